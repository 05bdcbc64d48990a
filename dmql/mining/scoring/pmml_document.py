"""Builds the elements of a PMML 4.4 document that every model shares: its fields and their derivations."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from xml.etree.ElementTree import Element, indent, tostring

from dmql.errors import Error

_NAMESPACE = "http://www.dmg.org/PMML-4_4"
_INVALID_XML_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

type Scalar = str | float | bool
type Operand = Element | Field | Scalar


@dataclass(frozen=True)
class Field:
    name: str
    data_type: str


def format_scalar(value: Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def get_data_type(value: Scalar) -> str:
    return "boolean" if isinstance(value, bool) else "string" if isinstance(value, str) else "double"


def make_element(tag: str, /, *children: Element, text: str | None = None, **attributes: Scalar | None) -> Element:
    element = Element(tag, {name: format_scalar(value) for name, value in attributes.items() if value is not None})
    element.text = text
    element.extend(children)
    return element


def apply_function(function: str, *operands: Operand) -> Element:
    """Return a call of a built-in function. Arithmetic on a missing operand gives a missing value."""
    return make_element("Apply", *map(_to_expression, operands), function=function)


def _to_expression(operand: Operand) -> Element:
    if isinstance(operand, Field):
        return make_element("FieldRef", field=operand.name)
    if isinstance(operand, Element):
        return operand
    return make_element("Constant", text=format_scalar(operand), dataType=get_data_type(operand))


def apply_if_present(function: str, *operands: Operand) -> Element:
    """Return a call that is missing if a field among `operands` is. Engines disagree on tests and text functions."""
    tests = [apply_function("isNotMissing", operand) for operand in operands if isinstance(operand, Field)]
    is_present = apply_function("and", *tests) if tests[1:] else tests[0]
    return apply_function("if", is_present, apply_function(function, *operands))


def build_coalesce(field: Field, default: Operand) -> Element:
    return apply_function("if", apply_function("isMissing", field), default, field)


def build_lookup(key: Field, values: Mapping[str, float], default: float) -> Element:
    """Return an expression for the entry of `values` at the text `key`; `default` if it is absent or missing."""
    rows = (
        make_element("row", make_element("key", text=text), make_element("value", text=str(value)))
        for text, value in values.items()
    )
    children = make_element("FieldColumnPair", field=key.name, column="key"), make_element("InlineTable", *rows)
    return make_element(
        "MapValues", *children, outputColumn="value", dataType="double", defaultValue=default, mapMissingTo=default
    )


def build_bins(field: Field, cut_points: Sequence[float], outputs: Sequence[Scalar]) -> Element:
    """Return the element of `outputs` for the bin of `field`. Each cut point is the lower bound of a bin."""
    bins = make_element("Discretize", field=field.name, dataType=get_data_type((*outputs, "")[0]))
    for output, (low, high) in zip(outputs, pairwise([None, *cut_points, None]), strict=False):
        interval = make_element("Interval", closure="closedOpen", leftMargin=low, rightMargin=high)
        bins.append(make_element("DiscretizeBin", interval, binValue=output))
    return bins


def describe_field(tag: str, field: Field, *children: Element, **attributes: Scalar) -> Element:
    optype = "categorical" if field.data_type in ("string", "boolean") else "continuous"
    element = make_element(tag, *children, name=field.name, optype=optype, dataType=field.data_type)
    element.attrib |= {name: format_scalar(value) for name, value in attributes.items()}
    return element


class PmmlDocument:
    """Collects fields, which share one namespace, and serializes them with a model."""

    def __init__(self, column_names: Iterable[str]) -> None:
        self.inputs: list[Field] = []
        self._names = set(column_names)
        self._ids = count(1)
        self._derivations: list[Element] = []

    def add_input(self, name: str, data_type: str) -> Field:
        self.inputs.append(Field(name, data_type))
        return self.inputs[-1]

    def reserve_field(self, name: str, data_type: str = "double") -> Field:
        """Return a new field, named `name` if that is free."""
        unique = name
        while unique in self._names:
            unique = f"{name}_{next(self._ids)}"
        self._names.add(unique)
        return Field(unique, data_type)

    def derive_field(self, name: str, expression: Operand, data_type: str = "double") -> Field:
        field = self.reserve_field(name, data_type)
        self._derivations.append(describe_field("DerivedField", field, _to_expression(expression)))
        return field

    def derive_constant(self, name: str, value: Scalar) -> Field:
        """Put text in an XML attribute, since PMML4S truncates a `Constant` at `&` or `]`, and drops an empty one."""
        if not isinstance(value, str):
            return self.derive_field(name, value, get_data_type(value))
        return self.derive_field(name, build_bins(self.derive_field(name, 0), [1], [value] * 2), "string")

    def serialize(self, target: Element, model: Element) -> bytes:
        fields = [*(describe_field("DataField", field) for field in self.inputs), target]
        root = make_element("PMML", xmlns=_NAMESPACE, version="4.4")
        root.append(make_element("Header", make_element("Application", name="dmql")))
        root.append(make_element("DataDictionary", *fields, numberOfFields=len(fields)))
        root.extend([make_element("TransformationDictionary", *self._derivations), model])
        indent(root, " ")
        text = tostring(root, "unicode", xml_declaration=True)
        if match := _INVALID_XML_CHARACTER.search(text):
            message = f"a name or a category has the control character U+{ord(match[0]):04X}, which XML cannot hold"
            raise Error(message, hint="remove it in the source, and mine the model again")
        return f"{text}\n".encode()
