"""Implements `export model` and `load model` for every task that has a `ModelFormat`."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dmql.binder.options import bind_options, parse_clause_value
from dmql.catalog.results import SavedResult, check_result_name, save_result
from dmql.commands.export import OVERWRITE
from dmql.commands.session_state import SessionState
from dmql.common.atomic_write import write_atomically
from dmql.common.result_table import ResultTable
from dmql.common.sql import quote_identifier
from dmql.context import Context
from dmql.errors import Error, attach_span
from dmql.logical.options import Option, parse_path
from dmql.mining.registry import KINDS, find_task
from dmql.mining.scoring.export_options import DIALECT, SQL_OPTIONS
from dmql.mining.scoring.model_json import decode_model_json, translate_model_errors
from dmql.mining.scoring.sql_dialects import to_dialect
from dmql.parser import nodes
from dmql.task import ModelFormat

OPTIONS: tuple[Option[Any], ...] = (OVERWRITE, *SQL_OPTIONS)

_FORMAT, _VERSION = "dmql model", 1


class _ModelFileHeader(msgspec.Struct, frozen=True):
    """The fields common to all versions of the model file."""

    format: str
    version: int


class _ModelFile(_ModelFileHeader, frozen=True):
    task: str
    model: msgspec.Raw


def export_model(statement: nodes.ExportModel, context: Context, session: SessionState) -> ResultTable:
    options = bind_options(statement.options, OPTIONS, context)
    path = parse_clause_value(parse_path, "to", statement.path, context)
    saved = context.catalog.get_definition(SavedResult, statement.name.text, statement.name.span)
    model_format = _find_model_format(saved.task)
    hint = f"`export {saved.name} to …` writes its rows"
    if model_format is None or saved.model is None:
        raise Error(f"`{saved.name}` is a result with no model to export", statement.name.span, hint)
    model = model_format.serialize(saved, context)
    if (suffix := path.suffix.lower()) not in (".json", ".sql", ".pmml"):
        raise Error("a model is exported as .pmml, .json or .sql", statement.path.span, hint)
    for option in SQL_OPTIONS if suffix != ".sql" else ():
        if option in options:
            raise Error(f"`{option.name}` is for a .sql file", options.spans[option.name])
    with translate_model_errors(f"`{saved.name}`"):
        if suffix == ".sql":
            content = f"{to_dialect(model_format.build_query(model, options, context), options[DIALECT])}\n".encode()
        elif suffix == ".json":
            model_file = _ModelFile(_FORMAT, _VERSION, saved.task, msgspec.Raw(model))
            content = msgspec.json.format(msgspec.json.encode(model_file), indent=1) + b"\n"
        elif model_format.build_pmml:
            content = model_format.build_pmml(model)
        else:
            raise Error(f"a model of {saved.task} is exported as .json or .sql", statement.path.span)
    with attach_span(statement.path.span), write_atomically(path, overwrite=options[OVERWRITE]) as temp_path:
        temp_path.write_bytes(content)
    return ResultTable(notes=(f"wrote the model {saved.name} to {path}",))


def load_model(statement: nodes.LoadModel, context: Context, session: SessionState) -> ResultTable:
    name = statement.name.text
    with attach_span(statement.name.span):
        check_result_name(context.catalog, name)
    path = parse_clause_value(parse_path, "load model", statement.path, context)
    with attach_span(statement.path.span):
        model_file = _read_model_file(path)
        if (model_format := _find_model_format(model_file.task)) is None:
            raise Error(f"{path} holds a model of an unknown kind, `{model_file.task}`", hint="upgrade dmql")
        with translate_model_errors(f"the model in {path}", "export it again"):
            result = _restore_result(model_format, model_file, context)
    existing = context.catalog.find_definition(SavedResult, name)
    if existing and not _is_replaceable(existing, result, model_file, context):
        kind = "model" if existing.model else "result"
        hint = f"choose another name, or first `drop {kind} {quote_identifier(name)}`"
        raise Error(f"`{name}` is a {kind} that was mined, so `load` does not replace it", statement.name.span, hint)
    save_result(context.catalog, name, model_file.task, result, statement.span.text)
    suffix = ", replacing the previous one" if existing else ""
    return ResultTable(notes=(f"loaded a {model_file.task} model as {name}{suffix}",))


def _restore_result(model_format: ModelFormat, model_file: _ModelFile, context: Context) -> ResultTable:
    """Mining built the same tables from the same numbers, so an arithmetic error means that one has changed."""
    try:
        with np.errstate(invalid="raise"):
            return model_format.restore(bytes(model_file.model).decode(), context)
    except ArithmeticError as error:
        raise msgspec.ValidationError(f"a number is out of range ({error})") from error


def _is_replaceable(existing: SavedResult, loaded: ResultTable, model_file: _ModelFile, context: Context) -> bool:
    """Return whether `existing` was loaded from a file or equals the model being loaded."""
    if context.catalog.read_provenance(SavedResult)[existing.name.lower()].statement.lower().startswith("load"):
        return True
    if not (existing.model and (model_format := _find_model_format(existing.task))):
        return False
    model = msgspec.json.decode(model_format.serialize(existing, context))
    return model in (msgspec.json.decode(loaded.model or b"0"), msgspec.json.decode(model_file.model))


def _find_model_format(task: str) -> ModelFormat | None:
    return find_task(task).model_format if task in KINDS else None


def _read_model_file(path: Path) -> _ModelFile:
    message, hint = f"{path} is not a dmql model", "`export model NAME to 'model.json'` writes one"
    with translate_model_errors(str(path)):
        try:
            content = path.read_text("utf-8-sig")
            if decode_model_json(content, _ModelFileHeader).format != _FORMAT:
                raise Error(message, hint=hint)
            return decode_model_json(content, _ModelFile, version=_VERSION)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except (UnicodeError, RecursionError, msgspec.DecodeError) as error:
            raise Error(f"{message}: {error}", hint=hint) from None
