"""Defines one level of an attribute's concept hierarchy."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from dmql.common.sql import Expression, sql, to_literal


@dataclass(frozen=True)
class Level:
    names: tuple[str, ...]
    """`generalize A to …` accepts any of these names; notes use the first."""
    sql: Expression
    """The expression for a row's member at this level."""
    _: KW_ONLY
    labels: tuple[str, ...] = ()
    """The members in order, if their text does not sort them. Unlisted members sort last."""
    ancestors: tuple[Expression, ...] = ()
    """Every higher level, if they are needed to distinguish members with the same name."""
    build_group_key: Callable[[], Expression] | None = field(default=None, compare=False, repr=False)
    min_member_count: int = 0
    """A lower bound on the number of members in the rows that the level was built for."""

    def __hash__(self) -> int:
        return hash(self.sql)

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def group_key(self) -> Expression | None:
        """For numbers and dates, a cheap key that determines the member at this level and all higher ones.

        It is built on first use, since most levels of a wide table are never grouped by.
        """
        return self.build_group_key() if self.build_group_key else None

    @cached_property
    def sort_key(self) -> Expression | None:
        """The expression that sorts the members, or None if their text does."""
        if not self.labels:
            return None
        return sql("list_position([$labels], $member)", labels=list(map(to_literal, self.labels)), member=self.sql)

    @property
    def member_key(self) -> Expression:
        """Two rows have equal keys exactly when they have the same member."""
        if not self.ancestors:
            return self.sql
        return sql("case when $x is not null then row($x, $ancestors) end", x=self.sql, ancestors=list(self.ancestors))


def disambiguate_labels(names: Sequence[object], ancestors: Sequence[Sequence[object]]) -> list[str | None]:
    """Return each name as text, qualified as `Springfield (Ohio)` if several members share it.

    `ancestors` has one column per higher level, lowest first. Only as many as needed are shown.
    """
    paths = list(zip(names, *ancestors, strict=True))
    labels: dict[tuple[object, ...], str | None] = {path: None for path in paths if path[0] is None}
    ambiguous = set(paths) - labels.keys()
    for length in range(1, len(ancestors) + 2):
        counts = Counter(path[:length] for path in ambiguous)
        for path in [path for path in ambiguous if counts[path[:length]] == 1]:
            qualifier = ", ".join("NULL" if part is None else str(part) for part in path[1:length])
            labels[path] = f"{path[0]} ({qualifier})" if length > 1 else str(path[0])
            ambiguous.remove(path)
    return [labels[path] for path in paths]
