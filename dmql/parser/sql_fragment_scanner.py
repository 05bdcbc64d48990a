"""Finds where embedded SQL fragments end, and rewrites them in DuckDB's syntax."""

from collections.abc import Sequence

from dmql.errors import Script, Span
from dmql.parser.lexer import CLOSE_BRACKETS, OPEN_BRACKETS, SYMBOL_ALIASES, Token, unquote_text
from dmql.parser.nodes import Sql

_NON_INITIAL_TOKENS = CLOSE_BRACKETS | {",", "as", "from", "having", "select", "to", "using", "where", "with"}
_CLAUSE_PAIRS = frozenset({("group", "by"), ("order", "by"), ("such", "that"), ("display", "as")})
_SQL_PAIRS = frozenset({("using", "("), ("using", "sample"), ("over", "("), ("with", "ordinality"), ("with", "time")})
_AFTER_IN = frozenset({"relevance", "contrast"})
_BEFORE_AMOUNT = frozenset({"=", "<", ">", "<=", ">=", "<>", "!=", "between", "and"})


class FragmentScanner:
    """Finds the ends of SQL fragments. Memoization visits each token once per follow set."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self._tokens = tokens
        self._next_index = compute_next_indices(tokens)
        self._cache: dict[frozenset[str], dict[int, int]] = {}

    def find_end(self, start: int, follow_set: frozenset[str]) -> int:
        """Return the index after the SQL at `start`, or `start` if there is none. `follow_set` may come after it."""
        tokens, cache = self._tokens, self._cache.setdefault(follow_set, {})
        if tokens[start].key in _NON_INITIAL_TOKENS or _get_key_pair(tokens, start) in _CLAUSE_PAIRS:
            return start
        visited, index = [], self._next_index[start]
        while index < len(tokens) and index not in cache and not _is_clause_start(tokens, index, follow_set):
            visited.append(index)
            index = self._next_index[index]
        end = cache.get(index, index)
        cache.update(dict.fromkeys(visited, end))
        return end


def compute_next_indices(tokens: Sequence[Token]) -> list[int]:
    """Return the index after each token, or after the brackets or CASE it opens. Unmatched `case` is a name."""
    next_index = list(range(1, len(tokens) + 1))
    brackets: list[int] = []
    cases: list[list[int]] = [[]]
    for index, token in enumerate(tokens):
        is_name = index > 0 and tokens[index - 1].key in (".", "as")
        if token.key in OPEN_BRACKETS:
            brackets.append(index)
            cases.append([])
            next_index[index] = len(tokens)
        elif token.key in CLOSE_BRACKETS and brackets:
            next_index[brackets.pop()] = index + 1
            cases.pop()
        elif token.key == "case" and not is_name and _get_key_pair(tokens, index)[1] != ",":
            cases[-1].append(index)
        elif token.key == "end" and not is_name and cases[-1]:
            next_index[cases[-1].pop()] = index + 1
    return next_index


def _is_clause_start(tokens: Sequence[Token], index: int, follow_set: frozenset[str]) -> bool:
    key, following = pair = _get_key_pair(tokens, index)
    if key in CLOSE_BRACKETS:
        return True
    # `in relevence to` is a typo in a dmql clause, and must be reported as one.
    is_dmql = following in _AFTER_IN or (index + 2 < len(tokens) and tokens[index + 2].key == "to")
    if pair in _SQL_PAIRS or (key == "in" and not is_dmql):
        return False
    is_label = following == ":" and tokens[index].kind == "WORD"
    return tokens[index - 1].ends_operand and (key in follow_set or (is_label and "WORD" in follow_set))


def _get_key_pair(tokens: Sequence[Token], index: int) -> tuple[str, str]:
    return tokens[index].key, tokens[index + 1].key if index + 1 < len(tokens) else ""


def build_plain_sql(script: Script, tokens: Sequence[Token]) -> Sql:
    """Return `tokens` as SQL, with parameters in DuckDB's syntax and all character offsets preserved."""
    return _rewrite_tokens(script, tokens, {})


def build_fragment(script: Script, tokens: Sequence[Token]) -> Sql:
    """Return `tokens` as SQL embedded in a dmql statement, translating the textbook's notation."""
    rewrites = {index: text for index, token in enumerate(tokens) if (text := _translate_token(token))}
    open_brackets: list[str] = []
    is_amount = False
    for index, token in enumerate(tokens):
        before = tokens[index - 1].key if index else ""
        if token.key in OPEN_BRACKETS:
            open_brackets.append(")" if (before, token.key) == ("in", "{") else "")
            if open_brackets[-1]:
                rewrites[index] = "("
        elif token.key in CLOSE_BRACKETS and open_brackets and (closing := open_brackets.pop()):
            rewrites[index] = closing
        elif token.kind == "NUMBER":
            is_amount = not open_brackets and (before in _BEFORE_AMOUNT or rewrites.get(index - 1) == "_")
        elif is_amount and _is_thousands_separator(tokens, index):
            rewrites[index] = "_"
    return _rewrite_tokens(script, tokens, rewrites)


def _translate_token(token: Token) -> str | None:
    if token.kind in ("STRING", "QUOTED") and not token.text[0].isascii():
        quote = "'" if token.kind == "STRING" else '"'
        return quote + unquote_text(token.text).replace(quote, quote * 2) + quote
    if token.kind == "NUMBER" and token.text[0] == "$":
        return f" {token.text[1:]}"
    if token.kind == "WORD" and token.text[-1] == "#":
        return f'"{token.text}"'
    if token.text in SYMBOL_ALIASES:
        return f" {token.key} " if token.key.isalpha() else token.key
    return None


def _is_thousands_separator(tokens: Sequence[Token], index: int) -> bool:
    """Detect the comma in `income >= 40,000`. Outside brackets, it has no other meaning."""
    if tokens[index].key != "," or index + 1 == len(tokens):
        return False
    before, after = tokens[index - 1], tokens[index + 1]
    digits = after.text.partition(".")[0]
    return before.text.lstrip("$").isdigit() and after.start == before.end + 1 and len(digits) == 3 and digits.isdigit()


def _rewrite_tokens(script: Script, tokens: Sequence[Token], rewrites: dict[int, str]) -> Sql:
    """Apply `rewrites`, preserving character offsets where possible, since DuckDB reports errors by offset."""
    span = Span(script, tokens[0].start, tokens[-1].end)
    pieces, position = [], span.start
    for index, token in enumerate(tokens):
        replacement = f"${token.text[1:]}" if token.kind == "PARAMETER" else rewrites.get(index)
        if replacement is not None:
            pieces += [script.text[position : token.start], replacement]
            consumes_space = token.text in "≥≤≠" and script.text.startswith(" ", token.end)
            position = min(token.end + consumes_space, span.end)
    return Sql("".join(pieces) + script.text[position : span.end], span)
