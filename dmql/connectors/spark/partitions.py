"""Runs dmql functions on Spark's executors, passing a few large pickled objects per task."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from math import isqrt
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from dmql.common.arrays import to_numpy
from dmql.connectors.distributed_backend import CountVector, PartitionEncoder, Partitions, add_results
from dmql.version import VERSION

_PARTITION_ROWS = 4_000_000
"""Rows without keys are cut into partitions of about this many values."""
_MAX_COLLECTED_SUMS = 16
"""With more cores, a second stage adds up their sums, so that the driver receives few."""
_CONTENT_SCHEMA = pa.schema({"content": pa.binary()})
_PARTITION_SCHEMA = pa.schema({"content": pa.binary(), "indices": pa.list_(pa.int64()), "counts": pa.list_(pa.int64())})
_CHUNK_SCHEMA = pa.schema({"shard": pa.int32(), "content": pa.binary()})


def encode_frame(rows: Any, keys: Sequence[str], row_count: int, core_count: int, encoder: PartitionEncoder) -> Any:
    """Return a DataFrame with one row per encoded partition of `rows`."""
    column_count = len(rows.columns)

    def encode_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        # An inner function is pickled by value, so this VERSION is the driver's.
        _check_version(VERSION)
        for part in _combine_batches(batches, None if keys else _PARTITION_ROWS // column_count):
            content, counts = encoder(part)
            indices = np.flatnonzero(counts)
            yield pa.record_batch([[pickle.dumps(content)], [indices], [counts[indices]]], _PARTITION_SCHEMA)

    if keys:
        rows = rows.repartition(core_count * (1 + row_count // (core_count * _PARTITION_ROWS)), *keys)
    return rows.mapInArrow(encode_partition, from_arrow_schema(_PARTITION_SCHEMA))


def _check_version(expected: str) -> None:
    if expected != VERSION:
        raise RuntimeError(f"the executors have dmql {VERSION}, and need {expected}")


def _combine_batches(batches: Iterator[pa.RecordBatch], min_rows: int | None) -> Iterator[pa.Table]:
    pending, row_count = [], 0
    for batch in batches:
        pending.append(batch)
        row_count += batch.num_rows
        if min_rows and row_count >= min_rows:
            yield pa.Table.from_batches(pending)
            pending, row_count = [], 0
    if row_count:
        yield pa.Table.from_batches(pending)


def _iter_contents(batches: Iterator[pa.RecordBatch], functions: Sequence[Callable[[Any], Any]]) -> Iterator[Any]:
    for blob in (blob for batch in batches for blob in batch["content"]):
        yield reduce(lambda content, function: function(content), functions, pickle.loads(blob.as_buffer()))


def _transform_contents(
    frame: Any, functions: Sequence[Callable[[Any], Any]], combine: Callable[[Iterator[Any]], Iterable[Any]] = iter
) -> Any:
    """Return a DataFrame in which each task applies `functions` to each content, then `combine` to all of them."""

    def run_task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for content in combine(_iter_contents(batches, functions)):
            yield pa.record_batch([[pickle.dumps(content)]], _CONTENT_SCHEMA)

    return frame.select("content").mapInArrow(run_task, from_arrow_schema(_CONTENT_SCHEMA))


def _sum_contents(contents: Iterator[Any]) -> list[Any]:
    """Return a list of the sum, or an empty one for a task with no content."""
    return [reduce(add_results, contents, first) for first in islice(contents, 1)]


@dataclass(frozen=True)
class SparkPartitions(Partitions):
    frame: Any
    core_count: int
    collect: Callable[[Callable[[Any], Any]], pa.Table]
    """Collects the DataFrame that a function builds, with cancellation and error translation."""
    persist: Callable[[Callable[[Any], Any]], Any]
    """Caches the DataFrame that a function builds, until the statement ends."""
    functions: tuple[Callable[[Any], Any], ...] = ()
    """They turn each content of `frame` into a partition."""

    def sum_counts(self, length: int) -> CountVector:
        pairs = "inline(arrays_zip(indices, counts))"
        indices, sums = self.collect(lambda _: self.frame.selectExpr(pairs).groupBy("indices").sum("counts")).columns
        totals = np.zeros(length, np.int64)
        totals[to_numpy(indices)] = to_numpy(sums)
        return totals

    def sum_results(self, function: Callable[[Any], Any]) -> Any:
        def build_frame(_: Any) -> Any:
            sums = _transform_contents(self.frame.coalesce(self.core_count), (*self.functions, function), _sum_contents)
            if self.core_count > _MAX_COLLECTED_SUMS:
                return _transform_contents(sums.repartition(isqrt(self.core_count)), (), _sum_contents)
            return sums

        return reduce(add_results, _iter_contents(self.collect(build_frame).to_batches(), ()))

    def map_contents(self, function: Callable[[Any], Any]) -> Partitions:
        return replace(self, functions=(*self.functions, function))

    def cache_contents(self) -> Partitions:
        frame = self.persist(lambda _: _transform_contents(self.frame, self.functions))
        return replace(self, frame=frame, functions=())

    def map_reduce(
        self, shard_count: int, split: Callable[[Any], Iterable[Any]], reduce: Callable[[int, list[Any]], Any]
    ) -> Iterator[Any]:
        functions = self.functions

        def split_partitions(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for content in _iter_contents(batches, functions):
                for shard, chunk in enumerate(split(content)):
                    yield pa.record_batch([[shard], [pickle.dumps(chunk)]], _CHUNK_SCHEMA)

        def reduce_shard(chunks):  # type: ignore[no-untyped-def]
            shard = chunks["shard"][0].as_py()
            result = reduce(shard, [pickle.loads(blob.as_buffer()) for blob in chunks["content"]])
            return pa.table([[shard], [pickle.dumps(result)]], schema=_CHUNK_SCHEMA)

        def build_frame(_: Any) -> Any:
            schema = from_arrow_schema(_CHUNK_SCHEMA)
            chunks = self.frame.select("content").mapInArrow(split_partitions, schema)
            # Partition by ID, since hashing would often give one task two shards and another none.
            return chunks.repartitionById(shard_count, "shard").groupBy("shard").applyInArrow(reduce_shard, schema)

        return (pickle.loads(blob.as_buffer()) for blob in self.collect(build_frame)["content"])
