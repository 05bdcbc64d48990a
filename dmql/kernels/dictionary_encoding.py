"""Dictionary-encodes a low-cardinality string column, comparing eight bytes at a time."""

import numpy as np

from dmql.common.array_types import Bitmaps, Bytes, Int64s, UInt16s
from dmql.kernels.jit import inlined, kernel, subroutine

MAX_DICTIONARY_SIZE = 8192
_MAX_WORDS = 16
_SLOT_BITS = 17
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(9)], np.uint64)
_FIRST_MASKS = _MASKS[np.clip(np.arange(18), 0, 8)]
_SECOND_MASKS = _MASKS[np.clip(np.arange(18) - 8, 0, 8)]
_SHIFT = np.uint64(64 - _SLOT_BITS)
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


class StringEncoder:
    """Assigns codes from 1, in order of first occurrence. It is not thread-safe."""

    def __init__(self) -> None:
        self._slots = np.zeros(1 << _SLOT_BITS, np.uint16)
        # Each entry is a string's length, then its zero-padded bytes. Row 0 starts with the entry count.
        self._entries = np.zeros((MAX_DICTIONARY_SIZE + 1, 1 + _MAX_WORDS), np.uint64)

    @property
    def dictionary(self) -> list[str]:
        """The strings in code order, decoded leniently, since Arrow may store arbitrary bytes for a NULL."""
        entries = self._entries[1 : int(self._entries[0, 0]) + 1]
        return [entry[1:].tobytes()[: entry[0]].decode(errors="replace") for entry in entries]

    def encode_strings(self, offsets: Int64s, data: Bytes) -> UInt16s | None:
        """Encode each `data[offsets[i] : offsets[i + 1]]`. Return None if there are too many or one is too long."""
        if offsets[-1] + 16 > len(data):
            data = np.concatenate([data[offsets[0] : offsets[-1]], np.zeros(16, np.uint8)])
            offsets = offsets - offsets[0]
        # This overlapping view holds the eight bytes that start at each byte offset.
        words: Bitmaps = np.ndarray(len(data) - 7, np.uint64, data, strides=(1,))
        words.flags.writeable = offsets.flags.writeable = False
        codes = np.empty(len(offsets) - 1, np.uint16)
        with np.errstate(over="ignore"):
            is_wide = bool(self._entries[1 : int(self._entries[0, 0]) + 1, 0].max(initial=0) > 8)
            missed = _lookup_codes(offsets, words, self._slots, self._entries.ravel(), is_wide, codes)
            return codes if not missed or _encode_misses(offsets, words, self._slots, self._entries, codes) else None


@subroutine
def _load_word(words: Bitmaps, start: int, length: int, offset: int) -> np.uint64:
    """Return the eight bytes of a string at `offset`, zero-padded past its end."""
    return np.uint64(words[np.uint64(start + offset)] & _MASKS[np.uint64(min(max(length - offset, 0), 8))])


@kernel
def _lookup_codes(offsets: Int64s, words: Bitmaps, slots: UInt16s, entries: Bitmaps, wide: bool, out: UInt16s) -> int:
    """Write the codes of strings up to 16 bytes that the first probe finds, and 0 for others. Return the miss count.

    `wide` means that some entry has over 8 bytes. Otherwise one word distinguishes them all.
    """
    missed = 0
    if wide:
        for row in range(len(out)):
            out[row] = code = _lookup_code(offsets, words, slots, entries, np.uint64(row), True)
            missed += code == 0
    else:
        for row in range(len(out)):
            out[row] = code = _lookup_code(offsets, words, slots, entries, np.uint64(row), False)
            missed += code == 0
    return missed


@inlined
def _lookup_code(
    offsets: Int64s, words: Bitmaps, slots: UInt16s, entries: Bitmaps, row: np.uint64, is_wide: bool
) -> np.uint16:
    """Return the code of the string at `row`, or 0. This is branch-free once inlined."""
    start = np.uint64(offsets[row])
    length = np.uint64(offsets[row + np.uint64(1)]) - start
    clipped = min(length, np.uint64(17))
    first = words[start] & _FIRST_MASKS[clipped]
    second = words[start + np.uint64(8)] & _SECOND_MASKS[clipped] if is_wide else np.uint64(0)
    code = slots[(first * _MULTIPLIERS[0] + second * _MULTIPLIERS[1]) >> _SHIFT]
    entry = np.uint64(code) * np.uint64(1 + _MAX_WORDS)
    difference = (entries[entry] ^ length) | (entries[entry + np.uint64(1)] ^ first)
    if is_wide:
        difference |= (entries[entry + np.uint64(2)] ^ second) | np.uint64(length > np.uint64(16))
    return np.uint16(code * np.uint16(difference == 0))


@kernel
def _encode_misses(offsets: Int64s, words: Bitmaps, slots: UInt16s, entries: Bitmaps, codes: UInt16s) -> bool:
    """Encode the rows whose code is 0, by open addressing. Return False if a limit is exceeded."""
    for row in range(len(codes)):
        if codes[row]:
            continue
        start = offsets[row]
        length = offsets[row + 1] - start
        if length > 8 * _MAX_WORDS:
            return False
        first, second = _load_word(words, start, length, 0), _load_word(words, start, length, 8)
        hashed, offset = first * _MULTIPLIERS[0] + second * _MULTIPLIERS[1], 16
        while offset < length:
            hashed = (hashed ^ (hashed >> np.uint64(32)) ^ _load_word(words, start, length, offset)) * _MULTIPLIERS[2]
            offset += 8
        slot = hashed >> _SHIFT
        while slots[slot] and not _is_equal(entries[slots[slot]], words, start, length):
            slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
        if not slots[slot]:
            if entries[0, 0] == MAX_DICTIONARY_SIZE:
                return False
            entries[0, 0] += np.uint64(1)
            slots[slot] = code = entries[0, 0]
            entries[code, 0] = length
            for offset in range(0, length, 8):
                entries[code, 1 + offset // 8] = _load_word(words, start, length, offset)
        codes[row] = slots[slot]
    return True


@subroutine
def _is_equal(entry: Bitmaps, words: Bitmaps, start: int, length: int) -> bool:
    offset = 0
    while offset < length and entry[1 + (offset >> 3)] == _load_word(words, start, length, offset):
        offset += 8
    return bool(offset >= length and entry[0] == np.uint64(length))
