"""Defines the logical nodes of frequent pattern mining, and the work that can be pushed down into them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any, ClassVar, Literal

from dmql.common.literals import Constant
from dmql.common.sql import quote_identifier
from dmql.logical.plan import MiningNode
from dmql.logical.relations import Attribute
from dmql.logical.spec import Ordering, Predicate

NO_LIMIT = 2**31 - 2
ROW_NUMBER = "dmql_row"
"""The key column that identifies one-row baskets after their lists are unnested."""

type PatternFamily = Literal["frequent", "closed", "maximal"]


@dataclass(frozen=True)
class BasketLayout:
    keys: tuple[Attribute, ...] = ()
    """Rows with equal keys form one basket. If empty, each row is a basket."""
    item: Attribute | None = None
    """The column of items or of item lists. If None, the items are derived from the attributes."""

    def __str__(self) -> str:
        basket = ", ".join(quote_identifier(key.name) for key in self.keys if key.name != ROW_NUMBER) or "row"
        return f"of {quote_identifier(self.item.name)} per {basket}" if self.item else f"per {basket}"


@dataclass(frozen=True)
class ItemBounds:
    """Bounds on a result column that lists items. `a & b` requires both."""

    min_length: int = 1
    max_length: int = NO_LIMIT
    contains: tuple[object, ...] = ()

    def __and__(self, other: ItemBounds) -> ItemBounds:
        lengths = max(self.min_length, other.min_length), min(self.max_length, other.max_length)
        return ItemBounds(*lengths, self.contains + other.contains)


@dataclass(frozen=True)
class TopK:
    count: int
    key: str | Ordering
    """The name of a measure, which ranks in descending order, or sort keys that only SQL can evaluate."""

    def __str__(self) -> str:
        return f"{self.count} by {self.key}"


@dataclass(frozen=True, kw_only=True)
class Pushdown:
    """The fields with which a search skips patterns that the Filter and Limit nodes above it would discard.

    Optimizer rules set them on a logical node, and its physical operator receives them. With no minimum support,
    the binder sets `predicate`, `top_k` and `raises_support`, because they then define the answer.
    """

    min_measures: Mapping[str, Fraction] = field(default_factory=dict)
    """Lower bounds by result column."""
    item_bounds: Mapping[str, ItemBounds] = field(default_factory=dict)
    prunes_input: bool = False
    """Whether to skip the baskets, items and lengths that `matching` and `item_bounds` exclude."""
    predicate: Predicate | None = None
    """Filters each batch of patterns, before `top_k`."""
    top_k: TopK | None = None
    raises_support: bool = False
    """Whether to search only at as low a support as `top_k` requires."""

    def get_pushdown_fields(self) -> dict[str, Any]:
        return {pushed.name: getattr(self, pushed.name) for pushed in fields(Pushdown)}


@dataclass(frozen=True, kw_only=True)
class PatternSearch(Pushdown, MiningNode):
    """Emits frequent patterns, in descending order of `DEFAULT_MEASURE`."""

    MEASURES: ClassVar[tuple[str, ...]] = ("count", "support")
    """The result columns that the search can rank by without SQL."""
    DEFAULT_MEASURE: ClassVar[str] = "count"
    ITEM_COLUMNS: ClassVar[tuple[str, ...]] = ()

    layout: BasketLayout
    groups: tuple[Attribute, ...] = ()
    """Each group is searched alone. Result clauses apply to the combined rows, so none can be pushed down."""
    family: PatternFamily = "frequent"
    excluding: tuple[Constant, ...] = ()
    matching: str = ""
    """The text of the metarule."""
    utility: str = ""
    """In a search by utility, the lowercase name of that column, which then orders the patterns."""
    has_level_supports: bool = False
    is_exhaustive: bool = False
    """Whether the answer depends on every frequent itemset, as Apriori's `levels` and a significance test do."""
    parameters: Mapping[str, object] = field(default_factory=dict, repr=False)
    """The value of each parameter of `such that`."""


class MineItemsets(PatternSearch):
    """Emits the itemsets of `family`."""

    ITEM_COLUMNS = ("items",)


class MineRules(PatternSearch):
    """Emits the association rules between frequent itemsets."""

    MEASURES = ("count", "support", "confidence", "lift", "leverage", "conviction")
    DEFAULT_MEASURE = "lift"
    ITEM_COLUMNS = ("antecedent", "consequent")


@dataclass(frozen=True, kw_only=True)
class MineSequences(PatternSearch):
    """Emits the sequential patterns of `family`. Each basket of `layout` is one sequence."""

    time: Attribute | None = None
    """If None, each row is a sequence, in the order of its list."""


@dataclass(frozen=True)
class MineRecommendations(MiningNode):
    """Emits the items to recommend beside each item, by descending score."""

    layout: BasketLayout
    excluding: tuple[Constant, ...] = ()
