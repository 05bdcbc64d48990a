"""Renders a script's comments, which are Markdown, as the prose of a report."""

import re
from functools import cache
from itertools import groupby

from markdown_it import MarkdownIt

from dmql.errors import redact_passwords
from dmql.rendering.value_formatting import escape_controls

_COMMENT = re.compile(r"--+[ \t]?([^\n]*)|/\*(.*?)\*/|\n[ \t]*(?=\r?\n)", re.DOTALL)
_BLOCK_START = re.compile(r"\s*([-*+>] |\d+[.)] |\||```)")
_HEADING_MARKER = re.compile(r"#{1,6} +")
_CODE_OR_STAR = re.compile(r"(```.*?```|`[^`]*`)|\(\*\)", re.DOTALL)
_MAX_HEADING_LENGTH = 100


def parse_comments(between_statements: str) -> list[list[str]]:
    """Return the lines of each comment paragraph. An empty line, or a ruler, ends a paragraph."""
    lines: list[str] = []
    for match in _COMMENT.finditer(between_statements):
        lines += [match[1]] if match[1] is not None else ["", *_strip_margin(match[2] or ""), ""]
    runs = groupby(lines, key=lambda line: bool(re.search(r"[\w|`]", line)))
    return [[line.rstrip() for line in run] for has_text, run in runs if has_text]


def _strip_margin(comment: str) -> list[str]:
    """Return the lines of a block comment without their indentation and any margin of asterisks."""
    lines = [line.strip() for line in comment.splitlines()]
    has_margin = all(line.startswith("*") for line in lines[1:] if line)
    return [line.removeprefix("*").strip() for line in lines] if has_margin else lines


def split_heading(lines: list[str]) -> tuple[str, str]:
    """Return (heading, body). A first line is a heading if it has `#`, or is short and does not continue."""
    first, rest = next(iter(lines), "").strip(), "\n".join(lines[1:])
    if marker := _HEADING_MARKER.match(first):
        return first[marker.end() :], rest
    is_prose = len(first) > _MAX_HEADING_LENGTH or re.search(r"[.?!] |[;,:]$", first) or rest.lstrip()[:1].islower()
    return ("", "\n".join(lines)) if is_prose or _BLOCK_START.match(first) else (first.removesuffix("."), rest)


def render_prose(paragraphs: list[list[str]]) -> str:
    if not paragraphs:
        return ""
    first, *others = paragraphs
    heading, body = ("", "\n".join(first)) if first[0].startswith("##") else split_heading(first)
    return render_markdown("\n\n".join([f"## {heading}" * bool(heading), body, *map("\n".join, others)]))


def render_markdown(text: str) -> str:
    text = "\n".join(map(escape_controls, redact_passwords(text).expandtabs(4).splitlines()))
    # Two occurrences of `count(*)` would emphasize the text between them.
    text = _CODE_OR_STAR.sub(lambda match: match[1] or r"(\*)", text)
    return str(_get_parser().render(text))


@cache
def _get_parser() -> MarkdownIt:
    """Return a parser that passes no HTML through and loads no image."""
    parser = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["image", "code", "lheading"])
    parser.add_render_rule("softbreak", lambda *_: " ")
    return parser
