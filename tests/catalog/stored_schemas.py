"""Builds the JSON Schemas of the stored types, in a form that no Python name or docstring affects.

After an intended format change, run `python -m tests.catalog.stored_schemas` to rewrite the snapshot.
"""

import json
import pkgutil
from importlib import import_module
from pathlib import Path

import msgspec

import dmql

SNAPSHOT_PATH = Path(__file__).with_suffix(".json")


def find_subclasses(base_class):
    for subclass in base_class.__subclasses__():
        yield subclass
        yield from find_subclasses(subclass)


def find_struct_types():
    """Import every dmql module and return the `msgspec.Struct` subclasses that they define."""
    for module in pkgutil.walk_packages(dmql.__path__, "dmql."):
        if not module.name.endswith(".__main__"):
            import_module(module.name)
    types = {subclass for subclass in find_subclasses(msgspec.Struct) if subclass.__module__.startswith("dmql.")}
    # The browser's other types are only sent to the page of the same release.
    return {kind for kind in types if not kind.__module__.startswith("dmql.ui.") or kind.__module__ == "dmql.ui.drafts"}


def format_signature(schema):
    """Identify an object schema by its JSON keys and tag, as in `{column, type=fill, value?}`. `?` marks a default."""
    keys = []
    for key, value in sorted(schema.get("properties", {}).items()):
        tag_suffix = f"={value['enum'][0]}" if len(value.get("enum", ())) == 1 else ""
        keys.append(key + tag_suffix + ("" if key in schema.get("required", ()) else "?"))
    return "{" + ", ".join(keys) + "}"


def canonicalize_schema(schema, components):
    """Drop titles and descriptions, sort unordered lists, and replace class names in references by signatures."""
    if not isinstance(schema, dict):
        return schema
    canonical = {}
    for keyword, value in schema.items():
        match keyword:
            case "title" | "description":
                continue
            case "$ref" if "enum" in components[value]:
                canonical |= canonicalize_schema(components[value], components)
            case "$ref":
                canonical[keyword] = format_signature(components[value])
            case "discriminator":
                canonical[keyword] = value["propertyName"]
            case "properties":
                canonical[keyword] = {key: canonicalize_schema(child, components) for key, child in value.items()}
            case "prefixItems":
                canonical[keyword] = [canonicalize_schema(child, components) for child in value]
            case "anyOf" | "oneOf" | "enum" | "required":
                children = (canonicalize_schema(child, components) for child in value)
                canonical[keyword] = sorted(children, key=lambda child: json.dumps(child, sort_keys=True))
            case "items" | "additionalProperties" | "propertyNames":
                canonical[keyword] = canonicalize_schema(value, components)
            case _:
                canonical[keyword] = value
    return canonical


def build_snapshot(struct_types):
    """Map the signature of each type, nested dataclasses included, to its schema, and each `KIND` to a signature."""
    snapshot = {}
    for struct_type in struct_types:
        (reference,), components = msgspec.json.schema_components(
            [struct_type], ref_template="{name}", schema_hook=lambda kind: {"type": "string", "format": kind.__name__}
        )
        for component in components.values():
            if "enum" not in component:
                signature, schema = format_signature(component), canonicalize_schema(component, components)
                assert snapshot.setdefault(signature, schema) == schema, f"two schemas have the signature {signature}"
        if kind := getattr(struct_type, "KIND", None):
            snapshot[f"definition kind {kind}"] = canonicalize_schema(reference, components)
    return json.loads(json.dumps(snapshot))


def write_snapshot():
    entries = sorted(build_snapshot(find_struct_types()).items())
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(schema, sort_keys=True)}" for key, schema in entries)
    SNAPSHOT_PATH.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    write_snapshot()
