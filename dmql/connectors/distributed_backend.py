"""Defines the interface of a distributed source, whose executors can run dmql code on data of any size."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dmql.backend.columns import ColumnType
from dmql.connectors.connector import Connector
from dmql.errors import Error

type CountVector = NDArray[np.int64]
type PartitionEncoder = Callable[[pa.Table], tuple[Any, CountVector]]
"""Encodes rows as a picklable partition, with counts to be summed over all partitions."""


class Partitions(ABC):
    """Encoded partitions that stay on the executors until the statement ends."""

    @abstractmethod
    def sum_counts(self, length: int) -> CountVector:
        """Return the element-wise sum of the partitions' counts."""

    @abstractmethod
    def sum_results(self, function: Callable[[Any], Any]) -> Any:
        """Return the sum, by `add_results`, of `function` of each partition. This is one job."""

    @abstractmethod
    def map_contents(self, function: Callable[[Any], Any]) -> Partitions:
        """Return the partitions that `function` makes of these. Each job calls it again, until `cache_contents`."""

    @abstractmethod
    def cache_contents(self) -> Partitions:
        """Return the same partitions, which the first job that reads them stores on the executors."""

    @abstractmethod
    def map_reduce(
        self, shard_count: int, split: Callable[[Any], Iterable[Any]], reduce: Callable[[int, list[Any]], Any]
    ) -> Iterator[Any]:
        """Divide each partition into one chunk per shard with `split`; yield `reduce` of each shard's chunks."""


def add_results(first: Any, second: Any) -> Any:
    """Add two lists or tuples element by element, and any other values by `+`."""
    if isinstance(first, list | tuple):
        return list(map(add_results, first, second, strict=True))
    return first + second


class DistributedBackend(Connector):
    @property
    @abstractmethod
    def max_rows(self) -> int:
        """The maximum number of rows that one query may collect."""

    @property
    @abstractmethod
    def core_count(self) -> int: ...

    @abstractmethod
    def count_rows(self, query: str) -> int: ...

    @abstractmethod
    def build_limit_error(self, row_count: int) -> Error:
        """Return the error for an attempt to collect `row_count` rows, which is over `max_rows`."""

    def check_row_limit(self, query: str) -> None:
        """Reject `query` if it has more than `max_rows` rows, before any is transferred."""
        if (row_count := self.count_rows(query)) > self.max_rows:
            raise self.build_limit_error(row_count)

    @abstractmethod
    def build_hash_query(self, query: str, names: Sequence[str], keys: Sequence[str], seed: int) -> str:
        """Add to `query` the 64-bit `row_hash` of `keys`, or else of `names` and a number for each duplicate."""

    @abstractmethod
    def build_sample_query(
        self, query: str, names: Sequence[str], keys: Sequence[str], fraction: Fraction, seed: int
    ) -> str:
        """Return a query for the columns `names` of about `fraction` of the rows, or of the groups by `keys`."""

    @abstractmethod
    def build_unnest_query(self, query: str, name: str) -> str:
        """Return a query for one column, `name`, with the elements of all the lists in `c1` of `query`."""

    @abstractmethod
    def encode_partitions(
        self, query: str, keys: Sequence[str], row_count: int, encoder: PartitionEncoder
    ) -> Partitions:
        """Encode the roughly `row_count` rows of `query`. Rows with equal `keys` go into one partition."""


@dataclass(frozen=True)
class DistributedQuery:
    """A query that a cluster can evaluate entirely."""

    cluster: DistributedBackend
    source_label: str
    query: str
    """The text in the cluster's SQL dialect."""
    types: tuple[ColumnType, ...]

    @property
    def names(self) -> list[str]:
        return [f"c{number}" for number in range(1, len(self.types) + 1)]
