"""Defines `terms()`, the SQL function that splits text into words. It is dmql's only tokenizer.

Stored models hold its output as their vocabulary, so its behaviour is part of the model format.
"""

from sqlglot import exp

from dmql.common.sql import Expression, sql, to_sql

# NULL gives no terms, so a test on them is never NULL.
_TEXT = "coalesce(cast({0} as varchar), '')"
# `lower(upper())` folds case, including the Greek final sigma.
_FOLDED = f"replace(lower(upper(nfc_normalize({_TEXT}))), 'ß', 'ss')"
# An apostrophe, or a zero-width joiner or non-joiner, belongs to a term only between two of its characters.
_PATTERN = r"[\pL\pN](?:[''\x{{200C}}\x{{200D}}]?[\pL\pM\pN])*"
_UNICODE_TERMS = f"regexp_extract_all(replace({_FOLDED}, '’', ''''), '{_PATTERN}')"
# The same terms for ASCII text, with a regular expression match for each punctuation mark instead of each term.
_ASCII_SPACED = rf"regexp_replace(replace(lower({_TEXT}), '_', ' '), '\B''|''\B|[^a-z0-9'' ]+', ' ', 'g')"
_ASCII_TERMS = f"list_filter(string_split({_ASCII_SPACED}, ' '), lambda dmql_term: dmql_term <> '')"
# DuckDB evaluates a repeated function call once, but not a repeated bare CASE.
_TOKENIZER = f"coalesce(case when strlen({_TEXT}) = length({_TEXT}) then {_ASCII_TERMS} else {_UNICODE_TERMS} end, [])"

CREATE_TOKENIZER_SQL = f"create temp macro terms(text) as {_TOKENIZER.format('text')}"


def build_terms_sql(text: Expression) -> Expression:
    return sql("terms($text)", text=text)


def find_tokenizer_calls(expression: Expression) -> list[Expression]:
    """Return the calls of `terms()` in `expression`, outermost first."""
    calls = expression.find_all(exp.Anonymous)
    return [call for call in calls if call.name.lower() == "terms" and len(call.expressions) == 1]


def inline_tokenizer(expression: Expression) -> Expression:
    """Return `expression` with the body of `terms()` for each call, so that it runs in DuckDB without dmql."""
    root = exp.Paren(this=expression.copy())
    for call in reversed(find_tokenizer_calls(root)):
        call.replace(exp.Var(this=_TOKENIZER.format(to_sql(call.expressions[0]))))
    return root.this  # type: ignore[no-any-return]
