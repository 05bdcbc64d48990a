"""Highlights input; keywords are not reserved, so a word is styled as one only where it parses as one."""

from collections.abc import Callable, Generator, Iterator, Sequence

from prompt_toolkit.document import Document
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.formatted_text.utils import split_lines
from prompt_toolkit.lexers import Lexer
from prompt_toolkit.styles import Style

from dmql.cli.meta_commands import is_command
from dmql.errors import Script
from dmql.parser.lalr_driver import get_grammar
from dmql.parser.lexer import IncompleteStatementError, Token, scan_tokens
from dmql.parser.sql_keywords import SQL_KEYWORDS

# The terminal's own ANSI palette suits its background.
_COLORS = {"string": "ansigreen", "number": "ansimagenta", "parameter": "ansiyellow", "comment": "ansibrightblack"}
STYLE = Style.from_dict({"prompt": "bold", "keyword": "ansicyan bold", "hint": _COLORS["comment"], **_COLORS})
_TOKEN_STYLES = {"STRING": "string", "ESCAPED": "string", "NUMBER": "number", "PARAMETER": "parameter"}
_MAX_HIGHLIGHT_LENGTH = 20_000


class StatementLexer(Lexer):
    def lex_document(self, document: Document) -> Callable[[int], StyleAndTextTuples]:
        lines = list(split_lines([(style and f"class:{style}", text) for style, text in highlight_text(document.text)]))
        return lambda number: lines[number] if number < len(lines) else []


def highlight_text(text: str) -> Iterator[tuple[str, str]]:
    """Yield (style, text) fragments that cover all of `text`."""
    if len(text) > _MAX_HIGHLIGHT_LENGTH:
        yield "", text
        return
    if is_command(text):
        end = len(text) - len(text.lstrip()) + len(text.split()[0])
        yield from (("keyword", text[:end]), ("", text[end:]))
        return
    tokens, unclosed = _scan_partial(text)
    keywords, position = set(_find_keywords(tokens)), 0
    for token in tokens:
        yield _highlight_gap(text[position : token.start])
        yield "keyword" if token.start in keywords else _TOKEN_STYLES.get(token.kind, ""), token.text
        position = token.end
    yield _highlight_gap(text[position:unclosed])
    yield {"/": "comment", '"': ""}.get(text[unclosed : unclosed + 1], "string"), text[unclosed:]


def _highlight_gap(text: str) -> tuple[str, str]:
    return "comment" if text.strip() else "", text


def _scan_partial(text: str) -> tuple[list[Token], int]:
    """Return the tokens, and the offset of an unclosed quote or comment, or else the length of `text`."""
    tokens: list[Token] = []
    try:
        for token in scan_tokens(Script(text)):
            tokens.append(token)
    except IncompleteStatementError as error:
        return tokens, error.span.start if error.span else len(text)
    return tokens, len(text)


def _find_keywords(tokens: Sequence[Token]) -> Iterator[int]:
    """Yield the start offset of each keyword."""
    start = 0
    for end in [*(index for index, token in enumerate(tokens) if token.key == ";"), len(tokens)]:
        while start < end:
            start += yield from _find_statement_keywords(tokens[start:end])
        start = end + 1


def _find_statement_keywords(tokens: Sequence[Token]) -> Generator[int, None, int]:
    """Yield keyword offsets and return the token count consumed; `use` and `define` need no closing `;`."""
    language = get_grammar()
    symbols = language.parse_prefix(tokens).symbols
    consumed = symbols[-1].end if symbols else 0
    keywords = {symbol.start for symbol in symbols if symbol.terminal in language.literals}
    keywords |= {symbol.end for symbol in symbols if language.literals.get(symbol.terminal) == "mine"}
    names = {symbol.start for symbol in symbols if symbol.terminal == "WORD"}
    length = consumed if 0 < consumed < len(tokens) and tokens[consumed].key in language.verbs else len(tokens)
    for index, token in enumerate(tokens[:length]):
        is_sql = token.key in SQL_KEYWORDS and index not in names and (not index or tokens[index - 1].key != ".")
        if token.kind == "WORD" and (index in keywords or is_sql):
            yield token.start
    return length
