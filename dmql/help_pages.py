"""Defines and renders the `help` pages; a mining task's page is generated from its declaration."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dmql.common.text import format_percentage
from dmql.errors import make_name_error
from dmql.logical.options import ChoiceParser, Option, parse_flag, parse_proportion
from dmql.mining.registry import KIND_SYNONYMS, KINDS, find_task
from dmql.parser.ast_builder import KIND_ALIASES, KIND_BY_VERB
from dmql.rendering.terminal.screen import Screen, wrap_text
from dmql.task import COMMON_CLAUSES, Task
lazy from dmql.commands.export import OPTIONS as EXPORT_OPTIONS
lazy from dmql.commands.load import OPTIONS as LOAD_OPTIONS
lazy from dmql.commands.prepare import OPTIONS as PREPARE_OPTIONS

_MAX_TERM_WIDTH = 34
_UNLIMITED_THRESHOLD = 10**9
_DISPLAY_FORMS = (
    "table, rules, crosstab, tree, graph, bar chart, pie chart, line chart, scatter plot, box plot, histogram, heatmap,"
    " waterfall, map, roc curve or gain chart; `with title '…'` names the chart"
)
_KINDS_BY_QUESTION = {
    "What is in this table?": ("profile", "statistics", "correlations", "dependencies"),
    "What occurs together?": ("associations", "itemsets", "sequences", "recommendations"),
    "What marks this group?": ("characteristics", "comparison", "relevance", "subgroups"),
    "What will this row be?": ("classification", "prediction"),
    "What happens over time?": ("trends", "forecast", "changes"),
    "What is alike, or not?": ("clusters", "outliers"),
    "What does the text say?": ("terms", "topics"),
    "Which columns suffice?": ("reducts", "approximations"),
}


@dataclass(frozen=True)
class HelpTopic:
    summary: str
    aliases: tuple[str, ...]
    usages: tuple[tuple[str, str], ...]
    examples: tuple[str, ...]
    """Statements that run in order on the demo database."""
    get_options: Callable[[], Sequence[Option[Any]]] = tuple


CLAUSES = {
    "from": ("from SOURCE", "a table, a 'file', a join, a query, a result or a cube"),
    "where": ("where CONDITION", "filter the input rows"),
    "in relevance to": ("in relevance to A, B", "the attributes to use"),
    "analyze": ("analyze A", "the target attribute, or the measures"),
    "by": ("by A", "the class label or grouping attribute"),
    "versus": ("versus SOURCE", "the contrasting class"),
    "group by": ("group by A", "the grouping attribute or basket key"),
    "of": ("of ITEM", "the item column"),
    "per": ("per A", "the key of a basket, sequence or series, or of a model's split"),
    "per row": ("per row", "a row is a basket of attribute=value items; a model's split has no key"),
    "over": ("over TIME", "the time or ordering column; a model is tested on the latest rows"),
    "into": ("into K", "the number of clusters"),
    "generalize": ("generalize A [to LEVEL]", "roll up the attribute's concept hierarchy"),
    "across levels": ("across levels", "mine cross-level patterns"),
    "across tables": ("across tables", "also search aggregates and conditions of related tables"),
    "matching": ("matching * => 'milk'", "a metarule that patterns must match"),
    "excluding": ("excluding 'bag'", "exclude these items, or these related tables and columns"),
    "set": ("set A = VALUE", "predict for these values"),
    "using": ("using METHOD", "the algorithm"),
    "with": ("with OPTION VALUE …", "thresholds and other options"),
    "such that": ("such that CONDITION", "filter the result rows"),
    "top": ("top N [by MEASURE]", "limit the result to the best N rows"),
    "order by": ("order by MEASURE", "sort the result"),
    "display as": ("display as FORM", _DISPLAY_FORMS),
}

TOPICS = {
    "mine": HelpTopic(
        "`mine KIND [as NAME]`, then clauses in any order; `as` saves the result as a table",
        ("clauses", "explain", "display", "find"),
        tuple(CLAUSES.values()),
        (
            "mine associations as rules from sales with support 5% such that lift > 2",
            "select antecedent from rules where consequent = ['pasta']",
            "explain characterize graduates",
        ),
    ),
    "load": HelpTopic(
        "read CSV, Excel, Parquet, JSON or ARFF files, or connect to a database",
        ("connect", "use", "data", "files", "show", "describe"),
        (
            ("load 'FILE' as NAME", "load a file into a table"),
            ("load baskets 'FILE' as NAME", "market basket data, one basket per line"),
            ("connect 'URL or FILE' as NAME", "attach a database, read-only"),
            ("use database NAME", "set the default database"),
            ("show tables", "also hierarchies, cubes and results"),
            ("describe TABLE", "its columns, types and missing values"),
        ),
        ("export sales to 'sales.csv'", "load 'sales.csv' as orders", "describe orders"),
        lambda: LOAD_OPTIONS,
    ),
    "prepare": HelpTopic(
        "preprocessing: `prepare TABLE as NAME`, then steps in order",
        ("clean", "fill", "bin", "normalize", "preprocessing", "imputation", "discretization"),
        (
            ("deduplicate", "remove duplicate rows"),
            ("fill A with median", "impute missing values; or mean, mode, a value"),
            ("discard missing A, B", "drop rows with missing values"),
            ("bin A into N using width", "discretize; or equal `frequency`"),
            ("smooth A into N", "replace each value by its bin's mean"),
            ("normalize A using zscore", "standardize; or minmax"),
            ("sample 10%", "take a random sample"),
        ),
        ("prepare customers as clean fill income with median bin age into 4", "describe clean"),
        lambda: PREPARE_OPTIONS,
    ),
    "hierarchies": HelpTopic(
        "concept hierarchies, such as city < state < country",
        ("hierarchy", "define", "generalize", "levels"),
        (
            ("define hierarchy H on TABLE as A < B < C", "columns, lowest first"),
            ("define hierarchy H for A as {'x', 'y'} < 'z'", "groups of values"),
            ("define hierarchy H for A as ..3 < 'low', 3.. < 'high'", "numeric ranges"),
            ("use hierarchy H for A", "select one of several"),
        ),
        (
            "show hierarchies",
            "define hierarchy life for age as ..40 < 'young', 40.. < 'older'",
            "characterize customers in relevance to age, channel generalize age",
        ),
    ),
    "relationships": HelpTopic(
        "the foreign keys that `across tables` follows",
        ("relationship", "related", "references"),
        (
            ("define relationship A (X) references B (Y)", "for a key that the source does not declare"),
            ("drop relationship A (X)", ""),
            ("show relationships", "the declared and the defined ones"),
        ),
        ("define relationship sales (customer_id) references customers (customer_id)", "show relationships"),
    ),
    "cubes": HelpTopic(
        "OLAP data cubes, to roll up, drill down, slice and pivot",
        ("cube", "compute", "roll", "drill", "slice", "dice", "pivot", "olap"),
        (
            ("define cube C [D, …]: MEASURE, … from TABLE", ""),
            ("compute cube C", "every dimension at its top level"),
            ("drill down on D [to LEVEL]", "move the last result to a finer level"),
            ("roll up on D [to LEVEL]", "move it to a coarser level"),
            ("slice CONDITION", "filter the facts; also `dice`"),
            ("pivot D", "its members become columns"),
            ("add D", "add a dimension; `drop D` removes one"),
        ),
        (
            "define cube shop [date, item]: revenue = sum(quantity * price) from sales",
            "compute cube shop",
            "drill down on item",
            "pivot date",
        ),
    ),
    "through": HelpTopic(
        "`drill through` gives the source rows behind a row of a result",
        (),
        (
            ("drill through row N", "of the last mined result or cube; the first row is 1"),
            ("drill through NAME row N [as NAME]", "of a named result, also in a reopened workspace"),
        ),
        ("mine associations as rules from sales with support 1% top 5", "drill through rules row 3"),
    ),
    "predict": HelpTopic(
        "apply a named model, clustering or set of rules to new rows",
        ("evaluate", "models", "model"),
        (
            ("predict MODEL from TABLE [as NAME]", "score each row"),
            ("predict … for 'CLASS' top N", "rank rows by class probability"),
            ("predict … such that CONDITION", "filter the scored rows; also `order by` and `top N by`"),
            ("evaluate MODEL from TABLE", "metrics on labeled rows"),
            ("export model MODEL to 'FILE'", ".json to reload, or .sql"),
            ("load model 'FILE' as NAME", ""),
        ),
        (
            "mine classification as risk from loans analyze outcome",
            "select * from risk.metrics",
            "predict risk from applicants for 'default' top 5",
        ),
    ),
    "export": HelpTopic(
        "write a table or a result to a file; the extension selects the format",
        ("save",),
        (
            ("export NAME to 'FILE'", "such as .csv, .xlsx, .parquet, .json or .md"),
            ("export to 'FILE'", "the last result"),
        ),
        ("mine itemsets from sales with support 8%", "export to 'itemsets.xlsx'"),
        lambda: EXPORT_OPTIONS,
    ),
}

KEY_BINDINGS = (
    ("Enter", "run a complete read-only line, or anything that ends in ;"),
    ("Alt+Enter", "insert a newline"),
    ("Tab", "complete; press again for the next completion"),
    ("Up, Down", "browse the history"),
    ("Right", "accept the suggestion from the history"),
    ("Ctrl-R", "search the history"),
    ("Ctrl-X Ctrl-E", "edit the text in your editor"),
    ("Ctrl-C", "cancel the statement, or discard the input"),
    ("Ctrl-D", "exit"),
)


def list_topics() -> dict[str, str]:
    """Return the summary of each help topic, by name."""
    kinds = {kind: find_task(kind).summary for kind in KINDS}
    others = {"commands": "REPL meta-commands", "keys": "key bindings"}
    return kinds | {name: topic.summary for name, topic in TOPICS.items()} | others


def render_help(subject: str, screen: Screen, command_usages: Sequence[tuple[str, str]]) -> list[str]:
    """Render the page for `subject`, which may be a phrase such as `mine associations` or `drill down`."""
    words = subject.lower().split()
    if not words:
        return list(_render_overview(screen))
    aliases = KIND_SYNONYMS | {name: name for name in list_topics()} | KIND_BY_VERB | KIND_ALIASES
    aliases |= {word: name for name, topic in TOPICS.items() for word in topic.aliases}
    name = next((aliases[word] for word in reversed(words) if word in aliases), None)
    if name is None:
        name = next((kind for kind in KINDS if words[0] in (option.name for option in find_task(kind).options)), None)
    if name is None:
        raise make_name_error("help on", subject, list_topics())
    if name in KINDS:
        return list(_render_task_page(find_task(name), screen))
    if name in TOPICS:
        return list(_render_topic_page(TOPICS[name], screen))
    return list(_render_terms(KEY_BINDINGS if name == "keys" else command_usages, screen))


def _render_overview(screen: Screen) -> Iterator[str]:
    """Render the overview, which fits an 80x24 terminal."""
    yield f"{screen.apply_style('mine KIND from TABLE', 'code')} answers:"
    grouped = {kind for kinds in _KINDS_BY_QUESTION.values() for kind in kinds}
    groups = _KINDS_BY_QUESTION | {"More": tuple(kind for kind in KINDS if kind not in grouped)}
    terms = [(question, ", ".join(kind for kind in kinds if kind in KINDS)) for question, kinds in groups.items()]
    yield from _render_terms([(question, kinds) for question, kinds in terms if kinds], screen)
    others = ", ".join(name for name in list_topics() if name not in KINDS)
    yield from _wrap_prose(f"Any SQL runs too. For options and examples: help KIND, or help {others}.", screen)


def _render_task_page(task: Task, screen: Screen) -> Iterator[str]:
    yield from _wrap_prose(f"`mine {task.kind}` finds {task.summary}", screen)
    clauses = [usage for keyword, usage in CLAUSES.items() if keyword in task.clauses - COMMON_CLAUSES]
    if task.methods:
        default, *others = task.methods
        clauses.append(("using METHOD", ", ".join([f"{default} (the default)", *others])))
    yield from _render_section("Clauses, in addition to those of `help mine`", _render_terms(clauses, screen), screen)
    yield from _render_options(task.options, screen)
    if task.measures:
        measures = _wrap_prose(", ".join(task.measures), screen, "  ")
        yield from _render_section("Measures for `such that` and `top N by`", measures, screen)
    yield from _render_examples([task.example, *task.extra_examples], screen)


def _render_topic_page(topic: HelpTopic, screen: Screen) -> Iterator[str]:
    yield from _wrap_prose(topic.summary[0].upper() + topic.summary[1:], screen)
    yield from _render_terms(topic.usages, screen)
    if options := topic.get_options():
        yield from _render_options(options, screen)
    yield from _render_examples(topic.examples, screen)


def _render_options(options: Iterable[Option[Any]], screen: Screen) -> Iterator[str]:
    return _render_section("Options, after `with`", _render_terms(list(map(describe_option, options)), screen), screen)


def describe_option(option: Option[Any]) -> tuple[str, str]:
    default, description = option.default, option.description
    if isinstance(option.parser, ChoiceParser):
        description += f": {', '.join(map(repr, option.parser.choices))}"
    is_unlimited = isinstance(default, int) and default > _UNLIMITED_THRESHOLD
    if option.parser is parse_flag or default in (None, ()) or is_unlimited:
        return option.name, description
    if isinstance(default, Fraction):
        default_text = format_percentage(float(default)) if option.parser is parse_proportion else f"{float(default):g}"
    elif isinstance(default, int):
        default_text = f"{default:,}"
    else:
        default_text = repr(list(default) if type(default) is tuple else default)
    return option.name, f"{description} ({default_text})"


def _render_examples(examples: Iterable[str], screen: Screen) -> Iterator[str]:
    """Render `examples` unwrapped, so that they can be copied. They go last, where they stay visible."""
    lines = (f"  {screen.apply_style(example, 'code')}" for example in examples)
    return _render_section("Examples, after `use database demo`", lines, screen)


def _render_section(heading: str, lines: Iterable[str], screen: Screen) -> Iterator[str]:
    yield from ("", screen.apply_style(heading, "bold"), *lines)


def _wrap_prose(text: str, screen: Screen, margin: str = "") -> Iterator[str]:
    return wrap_text(margin + text, screen.width, margin, is_prose=True)


def _render_terms(terms: Sequence[tuple[str, str]], screen: Screen) -> Iterator[str]:
    width = max((len(term) for term, _ in terms if len(term) <= _MAX_TERM_WIDTH), default=0)
    margin = " " * (width + 4)
    for term, description in terms:
        lines = list(wrap_text(description, screen.width and max(screen.width - len(margin), 20), "", is_prose=True))
        first_line = " " * (width - len(term) + 2) + lines.pop(0) if len(term) <= width else ""
        yield f"  {screen.apply_style(term, 'code')}{first_line}".rstrip()
        yield from (margin + line for line in lines if line)
