"""Formats counts and lists for messages, and manipulates column names."""

from collections.abc import Callable, Iterable, Sequence


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Format `count` with its noun, as in `1 row` and `2,500 rows`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage with three significant digits, as in `5%` and `0.0102%`."""
    return f"{float(f'{fraction * 100:.3g}'):.10f}".rstrip("0").rstrip(".") + "%"


def format_names(names: Sequence[str], limit: int) -> str:
    """Join the first `limit` of `names` and count the rest, as in `a, b and 3 more`."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def deduplicate_names(names: Iterable[str], normalize: Callable[[str], str] = str.lower) -> list[str]:
    """Add a unique suffix to each repeated name. SQL ignores case, so `Total` after `total` is `Total_1`."""
    originals = list(names)
    reserved, assigned = set(map(normalize, originals)), {}
    for name in originals:
        candidate, suffix = name, 0
        while normalize(candidate) in assigned or (suffix and normalize(candidate) in reserved):
            suffix += 1
            candidate = f"{name}_{suffix}"
        assigned[normalize(candidate)] = candidate
    return list(assigned.values())
