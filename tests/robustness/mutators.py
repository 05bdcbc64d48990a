"""Mutates a file's bytes, archive members or JSON values, for fuzzing."""

import copy
import gzip
import io
import json
import zipfile

_TOKENS = [
    *(bytes([byte]) for byte in b",;\t\"'\n\r\\ #%@{}[]<>:-.?0\0\1\xff"),
    *(text.encode() for text in ("\ufeff", "é", "٣", "²", "NA", "1e999", "9" * 30, "01/02/03", "sep=;\n", "Total")),
    *(b"\\ud800", b"\\u0000", b'""', b"null", b"[]", b"{}", b"NaN", b"-1", b"$1"),
]
_VALUES = (None, -1, 0, 1, 0.5, float("nan"), float("inf"), "", "x", True, [], [0], [[]], {})
INJECTION = "\\'\"`*/]]>$a{0}%s\n injected --"
"""Ends each kind of quote and comment, so `injected` becomes a token wherever text is not escaped."""


def mutate_bytes(content, random):
    for _ in range(random.randint(1, 3)):
        start, other = (random.randrange(len(content) + 1) for _ in range(2))
        replacement = random.choice([b"", content[other : other + 12], random.choice(_TOKENS), random.choice(_TOKENS)])
        end = start + random.choice([0, 0, 0, 1, 1, 5, len(replacement), len(content) * random.randint(0, 1)])
        content = content[:start] + replacement + content[end:]
    return content


def mutate_file(name, content, random):
    """Mutate `content`, usually inside its container, whose checksum would otherwise reject it before parsing."""
    if name.endswith(".gz") and random.random() < 0.7:
        return gzip.compress(mutate_bytes(gzip.decompress(content), random))
    if not name.endswith((".xlsx", ".ods")) or random.random() < 0.2:
        return mutate_bytes(content, random)
    archive = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(archive, "w") as target:
        mutated_member = random.choice(
            [path for path in source.namelist() if "theme" not in path and "docProps" not in path]
        )
        for member in source.namelist():
            target.writestr(
                member, mutate_bytes(source.read(member), random) if member == mutated_member else source.read(member)
            )
    return archive.getvalue()


def _list_slots(document):
    """Return the (container, key) pairs of `document`, grouped by field path."""
    slots_by_path, pending = {}, [(document, ())]
    for value, path in pending:
        for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            child_path = (*path, key if isinstance(key, str) else 0)
            slots_by_path.setdefault(child_path, []).append((value, key))
            pending.append((value[key], child_path))
    return list(slots_by_path.values())


def _list_replacements(value):
    """Return values of the type of `value`, which pass decoding and reach validation."""
    match value:
        case bool():
            return [not value]
        case int():
            return [value - 1, value + 1, -1, 0, 10**6, 2**31, 2**63 - 1, 10**30, -(10**30), 10**400]
        case float():
            return [-value, 0.0, 5e-324, 1e308, -1e308, 1e18]
        case str():
            return ["", "x", "select", "a\0", value.upper(), value + INJECTION]
        case list():
            return [[], value[:1], value[1:], value[:-1], value[::-1], value * 2, [*value, *value[-1:]]]
    return [{}] if isinstance(value, dict) else [0, "x", 0.5]


def mutate_json(text, random):
    """Return `text` with one value replaced or deleted, or one string renamed. All field paths are equally likely."""
    document = json.loads(text)
    slots = random.choice(_list_slots(document))
    container, key = random.choice(slots)
    value, draw = container[key], random.random()
    if draw < 0.1:
        del container[key]
    elif draw < 0.25:
        container[key] = random.choice(_VALUES)
    elif draw < 0.4 and len(slots) > 1:
        # Another element's value makes duplicate names and cyclic indexes.
        donor, donor_key = random.choice(slots)
        container[key] = copy.deepcopy(donor[donor_key])
    elif draw < 0.6 and isinstance(value, str):
        return json.dumps(document).replace(json.dumps(value), json.dumps(value + INJECTION))
    else:
        container[key] = random.choice(_list_replacements(value))
    return json.dumps(document)
