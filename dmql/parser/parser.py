"""Parses a script into dmql and plain SQL statements, and reports syntax errors."""

from collections.abc import Iterable, Iterator, Sequence

from dmql.errors import Error, Script, Span, find_closest
from dmql.parser import nodes
from dmql.parser.ast_builder import AstBuilder
from dmql.parser.lalr_driver import END, ParseFailure, get_grammar
from dmql.parser.lexer import CLOSE_BRACKETS, OPEN_BRACKETS, IncompleteStatementError, Token, scan_tokens
from dmql.parser.sql_fragment_scanner import build_fragment, build_plain_sql

MAX_NESTING = 40
MAX_TOKENS = 100_000
"""Both limits apply only to dmql statements. Plain SQL has DuckDB's limits."""

_SHARED_VERBS = frozenset("connect describe drop explain export load pivot prepare show summarize use".split())
SQL_VERBS = frozenset(
    """abort alter analyze attach begin call checkpoint comment commit copy create deallocate delete desc detach
    end execute force from import insert install merge pragma reset rollback select set start table truncate unpivot
    update vacuum values with""".split()
)
_STATEMENT_STARTS = {
    *(("define", subject) for subject in ("cube", "dimension", "hierarchy", "relationship")),
    *(("use", subject) for subject in ("data", "database", "hierarchy")),
    ("compute", "cube"),
}
_TERMINAL_DESCRIPTIONS = {
    "SQL": "a table or an expression",
    "WORD": "a name",
    "STRING": "a string",
    "NUMBER": "a number",
    END: "the end of the statement",
}
_VALUE_STARTS = frozenset({"+", "-", "[", "true", "false"})
_MISSING_SEMICOLON = "separate statements with `;`"
_MAX_EXPECTED_LISTED = 12
_MAX_QUOTED_LENGTH = 40
_TYPO_SIMILARITY = 0.74


def parse_script(script: Script) -> Iterator[nodes.Statement]:
    """Yield the statements of `script` lazily, so that those before a syntax error can run."""
    tokens: list[Token] = []
    for token in scan_tokens(script):
        if token.key == ";":
            yield from _parse_statements(script, tokens)
            tokens = []
            continue
        tokens.append(token)
        if len(tokens) == MAX_TOKENS + 1 and tokens[0].key in get_grammar().verbs - _SHARED_VERBS:
            _check_limits(script, tokens)
    yield from _parse_statements(script, tokens)


def diagnose_typo(sql_span: Span, error_end: int) -> Error | None:
    """Return the error for a misspelled keyword or missing `;` that was absorbed into invalid SQL, if any.

    `error_end` is the script offset at which DuckDB stopped parsing.
    """
    grammar, tokens = get_grammar(), list(scan_tokens(Script(sql_span.text)))
    words = [token for token in tokens[1:] if token.kind == "WORD" and sql_span.start + token.start < error_end]
    for token in words[-2:]:
        span = sql_span.slice_range(token.start, len(token.text))
        if token.key in grammar.verbs and not sql_span.text[: token.start].rpartition("\n")[2].strip():
            return Error(f"unexpected {_quote_token(token)}", span, _MISSING_SEMICOLON)
        if token.key not in grammar.terminals and (keyword := _suggest_keyword(token, grammar.terminals)):
            return Error(f"unexpected {_quote_token(token)}", span, f"did you mean `{keyword}`?")
    return None


def _parse_statements(script: Script, tokens: Sequence[Token]) -> Iterator[nodes.Statement]:
    """Parse the statements between two semicolons. `use` needs no `;`, nor does `define` before a newline."""
    start = 0
    while start < len(tokens):
        end = _find_next_statement(script, tokens, start) if tokens[start].key in ("define", "use") else len(tokens)
        statement, length = _parse_statement(script, tokens[start:end])
        yield statement
        start += length


def _find_next_statement(script: Script, tokens: Sequence[Token], start: int) -> int:
    for index in range(start + 2, len(tokens) - 1):
        before, verb, subject = tokens[index - 1 : index + 2]
        if tokens[start].key == "use":
            if verb.key == "use" and before.key not in ("database", "warehouse", "hierarchy", "for", ",", "."):
                return index
        elif (verb.key, subject.key) in _STATEMENT_STARTS or (verb.key == "mine" and subject.kind == "WORD"):
            is_complete = before.ends_operand or before.key == "all"
            if is_complete and "\n" in script.text[before.end : verb.start]:
                return index
    return len(tokens)


def _parse_statement(script: Script, tokens: Sequence[Token]) -> tuple[nodes.Statement, int]:
    verb = tokens[0].key
    if verb in SQL_VERBS or verb not in get_grammar().verbs:
        return _build_sql_statement(script, tokens, _diagnose_unknown_verb(script, tokens[0])), len(tokens)
    try:
        _check_limits(script, tokens)
    except Error as error:
        if verb not in _SHARED_VERBS:
            raise
        return _build_sql_statement(script, tokens, error), len(tokens)
    parsed = get_grammar().match_terminals(tokens, allow_prefix=verb == "use")
    if isinstance(parsed, ParseFailure):
        syntax_error = _build_syntax_error(script, tokens, parsed)
        if verb not in _SHARED_VERBS or _is_data_load(tokens):
            raise syntax_error
        dmql_error = syntax_error if _is_likely_dmql(tokens, parsed) else None
        return _build_sql_statement(script, tokens, dmql_error), len(tokens)
    if unclosed := _find_open_brackets(script, tokens[: parsed[-1].end]):
        raise IncompleteStatementError("unclosed bracket", unclosed[-1])
    sql_ranges = (tokens[start:end] for terminal, start, end in parsed if terminal == "SQL")
    fragments = {sql[0].start: build_fragment(script, sql) for sql in sql_ranges}
    return AstBuilder(script, fragments).build_node(get_grammar().build_tree(tokens, parsed)), parsed[-1].end


def _is_data_load(tokens: Sequence[Token]) -> bool:
    """Detect `load 'orders.csv'`, which DuckDB would report as an invalid extension name."""
    path = tokens[1].text if len(tokens) > 1 and tokens[1].kind == "STRING" else ""
    return tokens[0].key == "load" and "." in path and ".duckdb_extension" not in path


def _is_likely_dmql(tokens: Sequence[Token], failure: ParseFailure) -> bool:
    """Classify a failed parse by its second word: errors in `describe select` or `drop table` are SQL errors."""
    second = tokens[1].key if len(tokens) > 1 else ""
    if tokens[0].key == "drop":
        return second in ("hierarchy", "cube", "dimension", "model", "result", "relationship")
    if tokens[0].key == "pivot":
        return False
    if tokens[0].key == "explain":
        inner = 2 if second == "analyze" else 1
        return failure.index > inner and (tokens[inner].key not in _SHARED_VERBS or tokens[inner].key == "summarize")
    return second not in ("select", "from", "with", "(")


def _build_sql_statement(script: Script, tokens: Sequence[Token], dmql_error: Error | None) -> nodes.PlainSql:
    sql = build_plain_sql(script, tokens)
    return nodes.PlainSql(sql, dmql_error, span=sql.span)


def _diagnose_unknown_verb(script: Script, token: Token) -> Error | None:
    if token.kind != "WORD" or token.key in SQL_VERBS:
        return None
    match = _suggest_keyword(token, get_grammar().verbs | SQL_VERBS)
    hint = f"did you mean `{match}`?" if match else "expected a keyword such as `mine`, `load`, `define` or `select`"
    return Error(f"unknown statement {_quote_token(token)}", _get_token_span(script, token), hint)


def _check_limits(script: Script, tokens: Sequence[Token]) -> None:
    if len(tokens) > MAX_TOKENS:
        message = f"a statement can have at most {MAX_TOKENS:,} tokens"
        raise Error(message, _get_token_span(script, tokens[0]), "store long lists in a table, and refer to the table")
    _find_open_brackets(script, tokens)


def _find_open_brackets(script: Script, tokens: Sequence[Token]) -> list[Span]:
    open_brackets: list[Span] = []
    for token in tokens:
        if token.key in OPEN_BRACKETS:
            open_brackets.append(_get_token_span(script, token))
            if len(open_brackets) > MAX_NESTING:
                hint = "move the inner expression to a view, and refer to the view"
                raise Error(f"brackets are nested more than {MAX_NESTING} deep", open_brackets[-1], hint)
        elif token.key in CLOSE_BRACKETS:
            del open_brackets[-1:]
    return open_brackets


def _build_syntax_error(script: Script, tokens: Sequence[Token], failure: ParseFailure) -> Error:
    grammar = get_grammar()
    accepted = frozenset().union(*map(grammar.get_accepted, failure.stacks))
    phrases = {phrase for stack in failure.stacks for phrase in grammar.iter_phrases(stack)}
    keywords = sorted(phrases - _VALUE_STARTS if "NUMBER" in accepted else phrases)
    kinds = [description for name, description in _TERMINAL_DESCRIPTIONS.items() if name in accepted]
    choices = [f"`{keyword}`" for keyword in keywords]
    if len(choices) > _MAX_EXPECTED_LISTED:
        choices = ["another clause" if "where" in accepted else "a statement"]
    *others, last = *choices, *kinds
    expected = f"expected {', '.join(others)} or {last}" if others else f"expected {last}"
    if failure.index == len(tokens):
        return IncompleteStatementError(f"unexpected end of statement; {expected}", _get_token_span(script, tokens[-1]))
    token = tokens[failure.index]
    by_first_word = {keyword.split()[0]: keyword for keyword in keywords}
    if token.key in CLOSE_BRACKETS and not _find_open_brackets(script, tokens[: failure.index]):
        hint = "there is no matching opening bracket"
    elif token.key in grammar.verbs | SQL_VERBS - {"from", "with"} and END in accepted:
        hint = _MISSING_SEMICOLON
    elif token.kind == "WORD" and (match := _suggest_keyword(token, by_first_word)):
        hint = f"did you mean `{by_first_word[match]}`?"
    elif token.kind == "WORD" and failure.index > 1 and tokens[failure.index - 2].key == "mine":
        hint = "the mining kind is one word, as in `mine associations` or `mine itemsets`"
    else:
        return Error(f"unexpected {_quote_token(token)}; {expected}", _get_token_span(script, token))
    return Error(f"unexpected {_quote_token(token)}", _get_token_span(script, token), hint)


def _get_token_span(script: Script, token: Token) -> Span:
    return Span(script, token.start, token.end)


def _quote_token(token: Token) -> str:
    return f"`{token.text[:_MAX_QUOTED_LENGTH]}{'…' if len(token.text) > _MAX_QUOTED_LENGTH else ''}`"


def _suggest_keyword(word: Token, keywords: Iterable[str]) -> str | None:
    """Return the keyword that `word` may be a typo of. Transpositions come first: `form` suggests `from`."""
    choices = sorted(keywords)
    anagrams = (choice for choice in choices if len(choice) == len(word.key) and sorted(choice) == sorted(word.key))
    return next(anagrams, None) or find_closest(word.key[:_MAX_QUOTED_LENGTH], choices, _TYPO_SIMILARITY)
