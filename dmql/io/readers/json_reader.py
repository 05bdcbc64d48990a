"""Reads JSON and JSON Lines files, one row per object."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dmql.backend.database import Database
from dmql.backend.error_translation import SqlError
from dmql.common.sql import Expression, sql, to_column, to_literal, with_alias
from dmql.errors import Error, make_name_error
from dmql.io.read_options import FileRequest, ReadResult, format_excerpt, join_names
from dmql.io.readers.decoding import escape_glob, get_file_suffix, iter_blocks, open_text, write_temp_file
from dmql.io.type_inference.conversion import convert_fields
from dmql.io.type_inference.fields import CellKind, RawField, format_cell_name
from dmql.io.type_inference.number_formats import POINT
from dmql.io.type_inference.string_cleaning import normalize_cell, normalize_text

type KeyPath = tuple[str, ...]
_MAX_COLUMNS = 5_000
_MAX_LINE_LENGTH = 1 << 24
_ELEMENT_TYPES = {"UBIGINT": "BIGINT", "HUGEINT": "BIGINT", "NULL": "VARCHAR"}


def read_json(database: Database, request: FileRequest) -> ReadResult:
    notes: list[str] = []
    objects = _load_objects(database, request, notes)
    if not (paths := dict(_flatten_schema(_infer_schema(database, objects, request)))):
        raise Error(f"the objects in {request.path} have no keys")
    if len(paths) > _MAX_COLUMNS:
        raise Error(f"{request.path} has over {_MAX_COLUMNS:,} distinct keys", hint="save it as an array of objects")
    pointers = ["".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys) for keys in paths]
    names = [format_cell_name(index) for index in range(len(paths))]
    cells = [with_alias(sql("texts[$number]", number=number), name) for number, name in enumerate(names, 1)]
    template = "select $cells from (select json_extract_string(json, [$pointers]) as texts from $objects)"
    query = sql(template, cells=cells, pointers=list(map(to_literal, pointers)), objects=objects)
    rows = database.create_temp_table(query)
    fields = list(map(_build_field, paths, paths.values(), map(to_column, names), strict=True))
    if nested := ["_".join(keys) for keys in paths if len(keys) > 1]:
        notes.append(f"flattened nested objects into columns: {join_names(nested)}")
    return convert_fields(database, rows, fields, request).prepend_notes(*notes)


def _load_objects(database: Database, request: FileRequest, notes: list[str]) -> Expression:
    """Return a temporary table with one `json` value per row."""
    with open_text(request) as file:
        prefix = file.read(_MAX_LINE_LENGTH).lstrip()
    if not prefix:
        raise Error(f"{request.path} is empty")
    is_lines = get_file_suffix(request.path) != ".json" or re.match(r"\{.*\}[ \t]*\n\s*\{", prefix)
    layout, chunks = "newline_delimited", iter_blocks(request, complete_lines=False)
    if prefix.startswith("["):
        layout = "array"
    elif not is_lines:
        records = _extract_records(_parse_json("".join(chunks), request), request, notes)
        chunks = (json.dumps(record) + "\n" for record in records)
    template = "select json from read_json_objects($path, format = $layout, hive_partitioning = false)"
    try:
        with write_temp_file(database, chunks) as copy:
            return database.create_temp_table(sql(template, path=escape_glob(copy), layout=layout))
    except SqlError as error:
        if not error.is_input_error:
            raise
        _raise_syntax_error(request, layout)
        raise Error(f"{request.path} is not JSON that dmql can read: {error.message.rpartition(': ')[2]}") from None


def _parse_json(text: str, request: FileRequest, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: _build_unique_dict(pairs, request))
    except json.JSONDecodeError as error:
        location = f"line {first_line + error.lineno - 1} of {request.path}"
        excerpt = format_excerpt(" ".join(text[max(0, error.pos - 20) : error.pos + 20].split()))
        hint = "JSON allows no comments, no single quotes, and no comma before a closing bracket"
        raise Error(f"{location} is not JSON near {excerpt}: {error.msg.lower()}", hint=hint) from None
    except ValueError as error:
        raise Error(f"{request.path} is not JSON that dmql can read: {error}") from None


def _build_unique_dict(pairs: list[tuple[str, Any]], request: FileRequest) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise _build_duplicate_key_error(request)
    return members


def _build_duplicate_key_error(request: FileRequest) -> Error:
    return Error(f"an object in {request.path} has a duplicate key", hint="keep one of the two values")


def _raise_syntax_error(request: FileRequest, layout: str) -> None:
    """Parse the file in Python to raise any syntax error with its line number, which DuckDB miscounts."""
    with open_text(request) as file:
        if layout == "array":
            if len(text := file.read(_MAX_LINE_LENGTH)) < _MAX_LINE_LENGTH:
                _parse_json(text, request)
            return
        for number, line in enumerate(file, 1):
            if line.strip():
                _parse_json(line.rstrip(), request, number)


def _extract_records(document: Any, request: FileRequest, notes: list[str]) -> list[Any]:
    """Return the rows of one JSON object: under a key, as in API responses, or by column, as from pandas."""
    if not isinstance(document, dict):
        return [document]
    values = list(document.values())
    tables = [key for key, rows in document.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    requested = request.options.sheet
    if requested is not None and requested not in tables:
        raise make_name_error("array of objects", str(requested), tables)
    if len(tables) > 1 and requested is None:
        hint = f"select one: `with sheet '{tables[0]}'`"
        raise Error(f"{request.path} contains several tables: {join_names(tables)}", hint=hint)
    if tables:
        key = str(requested or tables[0])
        others = join_names(format_excerpt(other) for other in document if other != key)
        notes.append(f"read the rows under {format_excerpt(key)}" + (others and f", and skipped {others}"))
        return list(document[key])
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) and all(map(str.isdigit, value)) for value in values):
        indexes = dict.fromkeys(index for value in values for index in value)
        return [{key: value.get(index) for key, value in document.items()} for index in indexes]
    return [document]


def _infer_schema(database: Database, objects: Expression, request: FileRequest) -> Any:
    """Return the merged keys and types of all rows, computed from one row of each distinct structure."""
    template = (
        "select cast(json_group_structure(json) as text), count(*), "
        "min(case when not prefix(ltrim(json), '{') then cast(json as text) end), "
        "bool_or(len(json_keys(json)) > list_unique(json_keys(json))) from ("
        "select min(json) as json from (select json, json_structure(json) as shape, len(json_keys(json)) as keys, "
        "rowid as number from $objects) group by shape, keys order by min(number))"
    )
    structure, count, non_object, has_duplicates = database.fetch_row(sql(template, objects=objects))
    if not count:
        raise Error(f"{request.path} has no rows")
    if non_object is not None:
        message = f"each row of {request.path} must be an object, and one is {format_excerpt(non_object)}"
        raise Error(message, hint='write {"name": value}')
    if has_duplicates:
        raise _build_duplicate_key_error(request)
    schema = json.loads(structure)
    return schema if isinstance(schema, dict) else {}


def _flatten_schema(structure: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, schema in structure.items():
        if isinstance(schema, dict):
            yield from _flatten_schema(schema, (*prefix, key))
        else:
            yield (*prefix, key), schema


def _build_field(keys: KeyPath, schema: Any, cell: Expression) -> RawField:
    name = "_".join(map(normalize_text, keys))
    if isinstance(schema, list):
        structure = json.dumps(_simplify_schema(schema))
        value = sql("from_json($cell, $structure)", cell=cell, structure=structure)
        if structure == '["VARCHAR"]':
            item = normalize_cell(to_column("item"), strip_guard=False)
            value = sql("list_transform($value, lambda item: $item)", value=value, item=item)
        return RawField(name, value, CellKind.TYPED)
    if schema == "VARCHAR":
        return RawField(name, cell, CellKind.STRING)
    # DuckDB reports the type JSON for mixed values, such as numbers and "NA".
    return RawField(name, cell, CellKind.CELL if schema == "JSON" else CellKind.VALUE, POINT)


def _simplify_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_simplify_schema(schema[0])]
    if isinstance(schema, dict):
        # SQL names are case-insensitive, so an object whose keys differ only in case stays text.
        if len({key.lower() for key in schema}) < len(schema):
            return "VARCHAR"
        return {key: _simplify_schema(value) for key, value in schema.items()}
    return "VARCHAR" if schema == "JSON" else _ELEMENT_TYPES.get(schema, schema)
