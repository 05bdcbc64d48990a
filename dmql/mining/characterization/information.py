"""Computes entropy, information gain and Gini gain from weighted group counts."""

from collections.abc import Sequence
from functools import cached_property
from itertools import batched
from math import log, sqrt

import numpy as np
from numpy.typing import NDArray

from dmql.common.array_types import Floats
from dmql.common.cardinality import MAX_PAIR_COVARIANCE, MAX_UNVALIDATED_CATEGORIES, MIN_Z_SCORE, is_high_cardinality
from dmql.statistics.impurity import compute_entropy

type Codes = NDArray[np.int64]

_MAX_DENSE_CODES = 100_000
_BATCH_ATTRIBUTES, _BATCH_GROUPS = 128, 2_048
_MAX_FLOAT32_COUNT = 2**24


def combine_codes(columns: list[Codes], length: int) -> Codes:
    """Return one code for each combination of codes, in lexicographic order of `columns`."""
    codes, bound = np.zeros(length, np.int64), 1
    for column in columns:
        width = int(column.max(initial=0)) + 1
        codes, bound = codes * width + column, bound * width
        if bound > _MAX_DENSE_CODES:
            values, codes = np.unique(codes, return_inverse=True)
            bound = len(values)
    return codes


class MarginalDistribution:
    """One attribute's member code in each group and the row count of each member."""

    def __init__(self, codes: Codes, counts: NDArray[np.int64]) -> None:
        self.codes, self.counts = codes, counts.astype(np.float64)
        self.totals = np.bincount(codes, self.counts)
        self.member_count, self.row_count = int(np.count_nonzero(self.totals)), int(counts.sum())
        self.entropy = compute_entropy(self.totals)


def is_dense_marginal(marginal: MarginalDistribution) -> bool:
    """Return whether `compute_corrected_gains` takes `marginal`: it has few members, so it needs no validation."""
    return 0 < marginal.member_count <= MAX_UNVALIDATED_CATEGORIES


def compute_corrected_gains(rows: Sequence[MarginalDistribution], columns: Sequence[MarginalDistribution]) -> Floats:
    """Return `ContingencyTable.corrected_gain` for each pair, by products of one-hot matrices."""
    total, counts = rows[0].row_count, rows[0].counts
    dtype = np.float32 if total < _MAX_FLOAT32_COUNT else np.float64

    def encode_one_hot(marginals: Sequence[MarginalDistribution], groups: slice) -> NDArray[np.floating]:
        masks = [marginal.codes[groups] == np.flatnonzero(marginal.totals)[:, None] for marginal in marginals]
        return np.asarray(np.concatenate(masks), dtype)

    def compute_block(left: Sequence[MarginalDistribution], right: Sequence[MarginalDistribution]) -> Floats:
        sizes = [np.array([marginal.member_count for marginal in side]) for side in (left, right)]
        joint = np.zeros((sizes[0].sum(), sizes[1].sum()))
        for groups in (slice(start, start + _BATCH_GROUPS) for start in range(0, len(counts), _BATCH_GROUPS)):
            joint += (encode_one_hot(left, groups) * counts[groups].astype(dtype)) @ encode_one_hot(right, groups).T
        terms = joint * np.log2(joint.clip(1))
        for axis, size in enumerate(sizes):
            terms = np.add.reduceat(terms, np.cumsum(size) - size, axis)
        entropies = np.add.outer(*([marginal.entropy for marginal in side] for side in (left, right)))
        gains = (entropies - np.log2(total) + terms / total).round(12).clip(0)
        return np.asarray(gains - np.outer(sizes[0] - 1, sizes[1] - 1) * _compute_chance_gain(1, total))

    blocks = [list(batched(side, _BATCH_ATTRIBUTES, strict=False)) for side in (rows, columns)]
    return np.block([[compute_block(left, right) for right in blocks[1]] for left in blocks[0]])


def _compute_chance_gain(degrees_of_freedom: int, row_count: int) -> float:
    return degrees_of_freedom / (2 * log(2) * max(row_count, 1))


class ContingencyTable:
    """The joint distribution of an attribute and a class over the same groups. Information is in bits."""

    def __init__(self, members: MarginalDistribution, classes: MarginalDistribution) -> None:
        self._members, self._classes = members, classes
        self._pairs = members.codes * len(classes.totals) + classes.codes
        if len(members.totals) * len(classes.totals) > _MAX_DENSE_CODES:
            self._pairs = np.unique(self._pairs, return_inverse=True)[1]
        self._joint_counts = np.bincount(self._pairs, members.counts)
        gain = members.entropy + classes.entropy - compute_entropy(self._joint_counts)
        # Rounding keeps ties and thresholds independent of the order in which the groups were summed.
        self.in_sample_gain = max(round(gain, 12), 0.0) + 0.0
        """The mutual information of the attribute and the class."""
        self.needs_validation = is_high_cardinality(members.member_count, members.row_count)

    @property
    def gain(self) -> float:
        """`in_sample_gain` or, for a high-cardinality attribute, the part of it that holds leave-one-out."""
        return round(self.in_sample_gain * self._gain_factor, 12)

    @property
    def corrected_gain(self) -> float:
        """The gain minus its expected value for independent attributes at this row count (Miller, 1955)."""
        if self.needs_validation:
            return self.gain
        degrees_of_freedom = (self._members.member_count - 1) * (self._classes.member_count - 1)
        return self.gain - _compute_chance_gain(degrees_of_freedom, self._members.row_count)

    @property
    def gain_ratio(self) -> float:
        return min(self.gain / self._members.entropy, 1.0) if self.gain else 0.0

    @property
    def gini(self) -> float:
        """The decrease in Gini impurity."""
        if not self.gain:
            return 0.0
        members, total = self._members, self._members.row_count
        purity = members.counts @ (self._joint_counts[self._pairs] / members.totals[members.codes]) / total
        return max(float(purity - np.sum((self._classes.totals / total) ** 2)), 0.0) * self._gain_factor

    @cached_property
    def _gain_factor(self) -> float:
        """The fraction of the gain that holds leave-one-out, as `dmql.common.cardinality` defines it."""
        if not self.needs_validation or not self.in_sample_gain:
            return 1.0
        members, proportions = self._members, self._classes.totals / self._members.row_count
        is_used, purity = members.totals > 0, proportions @ proportions
        sizes = members.totals[is_used]
        matches = np.bincount(members.codes, members.counts * self._joint_counts[self._pairs])[is_used]
        expected = np.bincount(members.codes, members.counts * proportions[self._classes.codes])[is_used]
        squared_sums = matches - 2 * sizes * expected + sizes**2 * purity
        sum_squares = sizes * (1 + purity) - 2 * expected
        covariance = np.sum((squared_sums - sum_squares) / sizes)
        null_variance = 2 * (purity - 2 * np.sum(proportions**3) + purity**2) * np.sum(1 - 1 / sizes)
        if covariance <= MIN_Z_SCORE * sqrt(max(float(null_variance), 0.0)) + MAX_PAIR_COVARIANCE:
            return 0.0
        prediction_squares = np.sum(((sizes - 2) * squared_sums + sum_squares) / sizes**2)
        return min(float(covariance**2 / (prediction_squares * np.sum(squared_sums / sizes))), 1.0)
