"""Decodes and validates the JSON of a stored model, whichever task wrote it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec

from dmql.errors import Error


class _VersionHeader(msgspec.Struct):
    version: int


class _UnsupportedVersionError(Exception):
    """Its argument is the stored version."""


def decode_model_json[M](
    text: str, model_type: type[M], is_valid: Callable[[M], bool] | None = None, *, version: int | None = None
) -> M:
    """Decode `text`, under `translate_model_errors`. A `version` is checked first, since other fields depend on it."""
    if version is not None and (stored_version := msgspec.json.decode(text, type=_VersionHeader).version) != version:
        raise _UnsupportedVersionError(stored_version)
    model = msgspec.json.decode(text, type=model_type)
    if is_valid and not is_valid(model):
        raise msgspec.ValidationError("its fields are inconsistent")
    return model


@contextmanager
def translate_model_errors(subject: str, hint: str = "mine it again") -> Iterator[None]:
    """Raise an `Error` that names `subject` if decoding fails. `hint` is for corrupt JSON."""
    try:
        yield
    except _UnsupportedVersionError as error:
        raise Error(f"{subject} has version {error} of the model format", hint="upgrade dmql to read it") from None
    except msgspec.DecodeError as error:
        raise Error(f"{subject} is corrupt: {error}", hint=hint) from None
