"""Selects the text that `mine terms` and `mine topics` read."""

from sqlglot import exp

from dmql.backend.columns import ColumnType
from dmql.context import Context
from dmql.errors import Error
from dmql.logical.relations import Attribute
from dmql.logical.spec import MiningSpec
from dmql.mining.attribute_selection import report_excluded
from dmql.preprocessing.text_features import detect_text_attributes, find_tokenized_columns
from dmql.preprocessing.transform import derive_scan
from dmql.statistics.column_profiles import PREFIX_ROW_COUNT

_PREFIX_SQL = "select * from $rows limit $limit"


def bind_document(spec: MiningSpec, context: Context) -> Attribute:
    """Return the listed text attributes or, without a list, the columns of free text, joined into one."""
    span, targets = spec.clauses.get("in relevance to", spec.span), [target.sql for target in spec.analyze]
    calls = find_tokenized_columns(spec.attributes, spec.rows)
    listed = [calls.get(column, column) for column in spec.attributes]
    attributes = [column for column in listed if column.type.is_text and column.sql not in targets]
    if spec.has_attribute_list:
        report_excluded([column.name for column in listed if not column.type.is_text], "as not text", context)
    else:
        # Binding must not scan the source, so the choice is made from its first rows.
        prefix = derive_scan(
            spec.rows, spec.rows.build_query(_PREFIX_SQL, limit=PREFIX_ROW_COUNT), spec.rows.attributes
        )
        detected = detect_text_attributes(attributes, spec, prefix, context) if attributes[1:] else attributes
        attributes = [column for column in attributes if column in detected or spec.is_explicit(column)]
    if not attributes:
        raise Error(
            f"there is no attribute of free text to mine {spec.kind} from", span, "name one after `in relevance to`"
        )
    name = ", ".join(map(str, attributes))
    parts = [exp.Literal.string(" "), *(column.sql.copy() for column in attributes)]
    text = exp.Anonymous(this="concat_ws", expressions=parts) if attributes[1:] else attributes[0].sql
    return Attribute(name, text, ColumnType("VARCHAR"), span)
