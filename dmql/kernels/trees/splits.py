"""Finds the best split of a node on an attribute, from a histogram by code and class.

Gain and gain ratio follow Quinlan, C4.5 (1993) and its Release 8; Gini and variance follow Breiman et al., CART (1984).
Among equal splits, the lowest threshold is selected.
"""

from typing import Any, NamedTuple

import numpy as np

from dmql.common.array_types import Bitmaps, Bytes, Flags, Floats, Int16s, Int32s, Int64s, UInt16s, UInt32s
from dmql.common.cardinality import MAX_PAIR_COVARIANCE, MIN_Z_SCORE
from dmql.kernels.jit import Integer, count_bits, inlined, kernel, subroutine
from dmql.kernels.trees.binning import BinnedColumns, prefetch_row

GAIN, GAIN_RATIO, GINI, VARIANCE, LOG_LOSS = range(5)
"""The first two criteria use multiway categorical splits, and distribute rows with missing values.
LOG_LOSS is the gain of binary splits."""
NO_SPLIT = -1.0
NO_BRANCH = -1

_TIE_TOLERANCE = 1e-10
_MAX_EXHAUSTIVE_CATEGORIES = 10
_COUNTS = np.arange(4096.0)
_XLOGX_TABLE = _COUNTS * np.log2(np.maximum(_COUNTS, 1))

type _Cut = tuple[float, int, float, float, int]
"""The gain, the last index on the left, the weights of both sides, and the number of cuts tried."""


class SplitParams(NamedTuple):
    criterion: int
    class_count: int
    """Totals hold one weight per class. For VARIANCE this is 1, and they hold the count and the sum."""
    min_leaf: float


class TreeRows(NamedTuple):
    """The rows of a level, grouped by node. A fractional row appears in several nodes."""

    ids: UInt32s
    labels: Bytes
    amounts: Floats
    """Each row's weight, or its target for VARIANCE. It is empty if every weight is 1."""

    def take_rows(self, selection: slice | Int64s | Flags) -> TreeRows:
        amounts = self.amounts[selection] if len(self.amounts) else self.amounts
        return TreeRows(self.ids[selection], self.labels[selection], amounts)


class SplitCandidates(NamedTuple):
    gain: Floats
    """The impurity decrease times the node's weight, or NO_SPLIT."""
    split_info: Floats
    """The split information times the node's weight."""
    branches: Int32s
    low: Int32s
    high: Int32s
    """For a numeric split, the node's codes on either side of the threshold."""
    missing: Int32s
    """For a numeric split, the branch of missing values, or NO_BRANCH."""


class SplitBuffers(NamedTuple):
    table: Floats
    """The histogram, indexed by code and total. It and `marks` are zero between searches."""
    marks: Bitmaps
    order: UInt16s
    keys: Floats
    node: Floats
    left: Floats


class HistogramCache(NamedTuple):
    """Histograms indexed by slot, code and total. A large node's is its parent's minus its sibling's."""

    parents: Floats
    current: Floats
    slots: Int64s
    """For each node, its own slot, its parent's and its sibling's, or -1."""


def sum_weights(params: SplitParams, totals: Floats) -> Floats:
    """Return the weight of each row of `totals`. NumPy's `sum` is slow along a short axis."""
    return np.asarray(np.einsum("ij->i", totals[:, : params.class_count]))


def allocate_splits(size: int) -> SplitCandidates:
    return SplitCandidates(np.empty(size), np.empty(size), *np.empty((4, size), np.int32))


def make_scratch(size: int, width: int) -> SplitBuffers:
    marks, order = np.zeros(size // 64 + 1, np.uint64), np.empty(size, np.uint16)
    return SplitBuffers(np.zeros((size, width)), marks, order, np.empty(size), *np.empty((2, width)))


@kernel
def search_splits(
    params: SplitParams,
    columns: BinnedColumns,
    rows: TreeRows,
    starts: Int64s,
    searches: Int64s,
    cache: HistogramCache,
    routes: Int16s,
    scratch: SplitBuffers,
    splits: SplitCandidates,
) -> None:
    """Run `searches`, each a node, an attribute range, the first attribute's index in `splits`, and a route.

    The route is -1, or the offset in `routes` for the branches of an already searched categorical attribute.
    """
    for job in range(len(searches)):
        node, first, end, route = searches[job, 0], searches[job, 1], searches[job, 2], searches[job, 4]
        slot, parent, sibling = cache.slots[node, 0], cache.slots[node, 1], cache.slots[node, 2]
        low, high, start, stop = columns.starts[first], columns.starts[end], starts[node], starts[node + 1]
        table = cache.current[slot][low:high] if slot >= 0 else scratch.table[: high - low]
        node_rows = TreeRows(rows.ids[start:stop], rows.labels[start:stop], rows.amounts[start:stop])
        if parent >= 0:
            _subtract_histogram(params, cache.parents[parent][low:high], cache.current[sibling][low:high], table)
        elif slot < 0 or route < 0:
            if slot >= 0:
                table.fill(0.0)
            _build_histogram(params, columns, first, end, node_rows, table)
        for attribute in range(first, end):
            part = table[columns.starts[attribute] - low : columns.starts[attribute + 1] - low]
            buffers = SplitBuffers(part, scratch.marks, scratch.order, scratch.keys, scratch.node, scratch.left)
            if parent >= 0 or 2 * len(node_rows.ids) > len(part):
                code_count = _list_histogram_codes(params, buffers)
            else:
                code_count = _list_row_codes(columns.by_row, attribute, node_rows.ids, buffers)
            # Moving this dispatch to a subroutine would add two seconds of compile time.
            pair = searches[job, 3] + attribute - first
            splits.gain[pair], splits.split_info[pair], splits.branches[pair] = NO_SPLIT, 0.0, 2
            splits.missing[pair] = NO_BRANCH
            gain_factor = 1.0
            if code_count >= 2 and columns.needs_validation[attribute]:
                gain_factor = _validate_categories(params, columns.codes[attribute], node_rows, code_count, buffers)
            if code_count >= 2 and gain_factor > 0:
                if not columns.is_category[attribute]:
                    _split_numeric(params, code_count, buffers, splits, pair)
                elif params.criterion <= GAIN_RATIO:
                    _split_multiway(params, code_count, buffers, routes, route, splits, pair)
                else:
                    splits.gain[pair] = _split_binary(params, code_count, buffers, routes, route)
                splits.gain[pair] *= gain_factor
            for column in range(part.shape[1] if slot < 0 else 0):
                for index in range(code_count):
                    part[buffers.order[index], column] = 0.0


@subroutine
def _subtract_histogram(params: SplitParams, parent: Floats, sibling: Floats, table: Floats) -> None:
    """Set `table` to `parent` minus `sibling`, dropping the rounding errors that fractional rows leave."""
    for code in range(len(table)):
        is_used = get_weight(parent, code, params.class_count) - get_weight(sibling, code, params.class_count) > 1e-7
        for column in range(table.shape[1]):
            table[code, column] = parent[code, column] - sibling[code, column] if is_used else 0.0


@subroutine
def _build_histogram(
    params: SplitParams, columns: BinnedColumns, first: int, end: int, rows: TreeRows, table: Floats
) -> None:
    """Fill `table` row by row, since each row of a deep node is a cache miss. Four rows share each attribute loop."""
    by_row, starts, low, size = columns.by_row, columns.starts, columns.starts[first], len(rows.ids)
    for entry in range(0, size - 3, 4):
        for step in range(4):
            prefetch_row(by_row, rows.ids, entry + step, first, end)
        row_0, label_0, amount_0 = _load_row(rows, np.uint64(entry))
        row_1, label_1, amount_1 = _load_row(rows, np.uint64(entry + 1))
        row_2, label_2, amount_2 = _load_row(rows, np.uint64(entry + 2))
        row_3, label_3, amount_3 = _load_row(rows, np.uint64(entry + 3))
        for attribute in range(np.uint64(first), np.uint64(end)):
            offset = np.uint64(starts[attribute] - low)
            add_row(params, table, offset + by_row[row_0, attribute], label_0, amount_0)
            add_row(params, table, offset + by_row[row_1, attribute], label_1, amount_1)
            add_row(params, table, offset + by_row[row_2, attribute], label_2, amount_2)
            add_row(params, table, offset + by_row[row_3, attribute], label_3, amount_3)
    for entry in range(size - size % 4, size):
        row, label, amount = _load_row(rows, np.uint64(entry))
        for attribute in range(np.uint64(first), np.uint64(end)):
            add_row(params, table, np.uint64(starts[attribute] - low) + by_row[row, attribute], label, amount)


@inlined
def _load_row(rows: TreeRows, entry: np.uint64) -> tuple[int, int, float]:
    return rows.ids[entry], rows.labels[entry], get_amount(rows, entry)


@inlined
def get_amount(rows: TreeRows, entry: Any) -> float:
    return float(rows.amounts[entry]) if len(rows.amounts) else 1.0


@inlined
def add_row(params: SplitParams, totals: Floats, index: Any, label: int, amount: float) -> None:
    if params.criterion == VARIANCE:
        totals[index, 0] += 1.0
        totals[index, 1] += amount
    else:
        totals[index, label] += amount


@inlined
def _list_histogram_codes(params: SplitParams, scratch: SplitBuffers) -> int:
    """Write the histogram's non-empty codes to `scratch.order` in ascending order, and return their count."""
    count = 0
    for code in range(len(scratch.table)):
        scratch.order[np.uint64(count)] = code
        count += get_weight(scratch.table, code, params.class_count) > 0
    return count


@inlined
def _list_row_codes(by_row: UInt16s, attribute: int, row_ids: UInt32s, scratch: SplitBuffers) -> int:
    """List the codes like `_list_histogram_codes`, by scanning the rows, for nodes with fewer rows than codes."""
    marks, count = scratch.marks, 0
    for row_id in row_ids:
        code = np.int64(by_row[row_id, attribute])
        marks[code >> 6] |= np.uint64(1) << np.uint64(code & 63)
    for word in range((len(scratch.table) + 63) >> 6):
        bits, marks[word] = marks[word], 0
        while bits:
            rest = bits & (bits - np.uint64(1))
            scratch.order[np.uint64(count)] = 64 * word + count_bits((bits ^ rest) - np.uint64(1))
            count += 1
            bits = rest
    return count


@inlined
def get_weight(totals: Floats, index: Any, class_count: int) -> float:
    weight = totals[index, 0]
    if class_count == 2:
        return float(weight + totals[index, 1])
    for label in range(1, class_count):
        weight += totals[index, label]
    return float(weight)


@inlined
def _get_xlogx(weight: float) -> float:
    count = np.int64(weight)
    if count == weight and np.uint64(count) < np.uint64(len(_XLOGX_TABLE)):
        return float(_XLOGX_TABLE[np.uint64(count)])
    return float(weight * np.log2(weight)) if weight > 0 else 0.0


@inlined
def _compute_impurity(criterion: int, node: Floats, left: Floats, weight: float, left_weight: float) -> float:
    """Return the weighted impurity of `left` plus that of `node - left`, up to a constant per node."""
    right_weight, left_sum, right_sum = weight - left_weight, 0.0, 0.0
    if criterion <= GAIN_RATIO or criterion == LOG_LOSS:
        for label in range(len(node)):
            left_sum += _get_xlogx(left[label]) + _get_xlogx(node[label] - left[label])
        return _get_xlogx(left_weight) + _get_xlogx(right_weight) - left_sum
    for label in range(len(node)):
        left_sum += left[label] * left[label]
        right_sum += (node[label] - left[label]) ** 2
    return -(left_sum / left_weight if left_weight > 0 else 0.0) - right_sum / right_weight


@inlined
def _compute_pair_impurity(criterion: int, first: float, second: float) -> float:
    """Return the weighted impurity, up to a constant, of two class weights or of a count and a sum."""
    if criterion == VARIANCE:
        return -second * second / first
    if criterion == GINI:
        return 2 * first * second / (first + second)
    return _get_xlogx(first + second) - (_get_xlogx(first) + _get_xlogx(second))


@inlined
def _sum_codes(params: SplitParams, table: Floats, codes: UInt16s, node: Floats, left: Floats) -> tuple[float, float]:
    """Sum the totals of `codes` into `node`, and clear `left`. Return their weight and impurity."""
    weight = 0.0
    for column in range(len(node)):
        amount = 0.0
        for code in codes:
            amount += table[code, column]
        node[column], left[column] = amount, 0.0
        weight += amount if column < params.class_count else 0.0
    return weight, _compute_impurity(params.criterion, node, left, weight, 0.0)


@inlined
def _find_cut(params: SplitParams, scratch: SplitBuffers, first: Integer, end: int) -> _Cut:
    """Return the best cut of `order[first:end]`."""
    codes = scratch.order[first:end]
    gain, index, left, right, tried = _evaluate_cuts(params, scratch.table, codes, scratch.node, scratch.left)
    return gain, index + int(first) if index >= 0 else -1, left, right, tried


@subroutine
def _evaluate_cuts(params: SplitParams, table: Floats, codes: UInt16s, node: Floats, left: Floats) -> _Cut:
    """With two totals per code, as for two classes and regression, the running sums stay in registers."""
    criterion, is_pair = params.criterion, len(node) == 2
    node_first = node_second = first = second = 0.0
    if is_pair:
        for code in codes:
            node_first += table[code, 0]
            node_second += table[code, 1]
        weight = node_first if criterion == VARIANCE else node_first + node_second
        impurity = _compute_pair_impurity(criterion, node_first, node_second)
    else:
        weight, impurity = _sum_codes(params, table, codes, node, left)
    min_weight = params.min_leaf - 1e-6
    if criterion == GAIN_RATIO:
        min_weight = max(min_weight, min(0.1 * weight / params.class_count, 25.0) - 1e-6)
    best, min_gain, best_index, best_weight, left_weight, tried = NO_SPLIT, NO_SPLIT, -1, 0.0, 0.0, 0
    for index in range(len(codes) - 1):
        code = codes[index]
        if is_pair:
            first += table[code, 0]
            second += table[code, 1]
            left_weight = first if criterion == VARIANCE else first + second
        else:
            for label in range(len(left)):
                left[label] += table[code, label]
            left_weight += get_weight(table, code, params.class_count)
        if left_weight < min_weight or weight - left_weight < min_weight:
            continue
        tried += 1
        if is_pair:
            right_impurity = _compute_pair_impurity(criterion, node_first - first, node_second - second)
            gain = impurity - (_compute_pair_impurity(criterion, first, second) + right_impurity)
        else:
            gain = impurity - _compute_impurity(criterion, node, left, weight, left_weight)
        if gain > min_gain:
            best, best_index, best_weight = max(gain, 0.0), index, left_weight
            min_gain = best + _TIE_TOLERANCE * best
    return best, best_index, best_weight, weight - best_weight, tried


@inlined
def _split_numeric(params: SplitParams, size: int, scratch: SplitBuffers, splits: SplitCandidates, pair: int) -> None:
    order = scratch.order
    has_missing = order[0] == 0
    is_c45 = params.criterion <= GAIN_RATIO
    gain, index, left, right, tried = _find_cut(params, scratch, np.int64(has_missing and is_c45), size)
    if index < 0 and (is_c45 or not has_missing):
        return
    low, high = np.int64(order[max(index, 0)]), np.int64(order[index + 1])
    if is_c45:
        missing = get_weight(scratch.table, 0, params.class_count)
        parts = _get_xlogx(left) + _get_xlogx(right) + _get_xlogx(missing)
        splits.split_info[pair] = _get_xlogx(left + right + missing) - parts
        if params.criterion == GAIN_RATIO:
            # C4.5 Release 8 applies an MDL penalty for the choice among thresholds.
            gain -= _get_xlogx(float(tried)) / tried
            if gain <= 1e-9:
                return
    elif has_missing:
        # Missing values were tried on the left. Move them to the end to try them on the right.
        for position in range(1, size):
            order[position - 1] = order[position]
        order[size - 1] = 0
        other_gain, index, _, _, _ = _find_cut(params, scratch, np.int64(0), size)
        splits.missing[pair] = 0
        if other_gain > gain + _TIE_TOLERANCE * abs(gain) and index < size - 2:
            gain, low, high, splits.missing[pair] = other_gain, np.int64(order[index]), np.int64(order[index + 1]), 1
    splits.gain[pair], splits.low[pair], splits.high[pair] = gain, low, high


@subroutine
def _validate_categories(
    params: SplitParams, column: UInt16s, rows: TreeRows, size: int, scratch: SplitBuffers
) -> float:
    """Return the fraction of the gain that holds leave-one-out, or 0, as `dmql.common.cardinality` defines it."""
    table, node, squares, is_regression = scratch.table, scratch.node, scratch.keys, params.criterion == VARIANCE
    codes = scratch.order[np.int64(scratch.order[0] == 0 and params.criterion <= GAIN_RATIO) : size]
    total = _sum_codes(params, table, codes, node, scratch.left)[0]
    for code in codes:
        squares[code] = 0.0
    # The variance of the product of two independent rows' deviations.
    product_variance = purity = 0.0
    if is_regression:
        for entry in range(len(rows.ids)):
            square = (rows.amounts[entry] - node[1] / total) ** 2
            squares[column[rows.ids[entry]]] += square
            product_variance += square / total
        product_variance *= product_variance
    else:
        for label in range(len(node)):
            proportion = node[label] / total
            purity += proportion**2
            product_variance += proportion**2 * (1 - 2 * proportion)
            for code in codes:
                squares[code] += table[code, label] * (1 - 2 * proportion)
        product_variance += purity**2
    between = covariance = prediction_squares = null_variance = 0.0
    for code in codes:
        weight, squared_sum = get_weight(table, code, params.class_count), 0.0
        for label in range(np.int64(is_regression), len(node)):
            squared_sum += (table[code, label] - weight * node[label] / total) ** 2
        between += squared_sum / weight
        if weight > 1:
            sum_squares = squares[code] + weight * purity
            covariance += (squared_sum - sum_squares) / weight
            prediction_squares += ((weight - 2) * squared_sum + sum_squares) / weight**2
            null_variance += 2 * product_variance * (1 - 1 / weight)
    margin = 0.0 if is_regression else MAX_PAIR_COVARIANCE
    if covariance <= MIN_Z_SCORE * np.sqrt(max(null_variance, 0.0)) + margin or prediction_squares <= 0:
        return 0.0
    return min(covariance**2 / (prediction_squares * between), 1.0)


@inlined
def _split_multiway(
    params: SplitParams, size: int, scratch: SplitBuffers, routes: Int16s, route: int, out: SplitCandidates, pair: int
) -> None:
    """Split with one branch per category. As in C4.5, only two branches need to reach `min_leaf`."""
    first = np.int64(scratch.order[0] == 0)
    non_null, gain = _sum_codes(params, scratch.table, scratch.order[first:size], scratch.node, scratch.left)
    missing = get_weight(scratch.table, 0, params.class_count)
    info, large_count = _get_xlogx(non_null + missing) - _get_xlogx(missing), 0
    for index in range(first, size):
        code = scratch.order[index]
        weight = get_weight(scratch.table, code, params.class_count)
        large_count += weight >= params.min_leaf - 1e-6
        info -= _get_xlogx(weight)
        gain -= _get_xlogx(weight)
        for label in range(params.class_count):
            gain += _get_xlogx(scratch.table[code, label])
        if route >= 0:
            routes[route + code] = index - first
    if large_count >= 2:
        out.gain[pair], out.split_info[pair], out.branches[pair] = max(gain, 0.0), info, size - first


@subroutine
def _split_binary(params: SplitParams, size: int, scratch: SplitBuffers, routes: Int16s, route: int) -> float:
    """Split the categories, missing included, in two. For two classes or regression, cut in order of the mean.

    For more classes, try every subset or, with many categories, the order by each class's proportion.
    """
    if params.class_count > 2 and size <= _MAX_EXHAUSTIVE_CATEGORIES:
        return _search_subsets(params, size, scratch, routes, route)
    best = NO_SPLIT
    for column in range(0 if params.class_count > 2 else len(scratch.node) - 1, len(scratch.node)):
        for index in range(size):
            code = scratch.order[index]
            scratch.keys[code] = scratch.table[code, column] / get_weight(scratch.table, code, params.class_count)
        _sort_by_key(scratch.order, size, scratch.keys)
        gain, last, _, _, _ = _find_cut(params, scratch, np.int64(0), size)
        if gain > best + _TIE_TOLERANCE * abs(best):
            best = gain
            for index in range(size if route >= 0 else 0):
                routes[route + scratch.order[index]] = index > last
    return best


@subroutine
def _search_subsets(params: SplitParams, size: int, scratch: SplitBuffers, routes: Int16s, route: int) -> float:
    """Try every subset in Gray code order, in which consecutive subsets differ by one category."""
    weight, impurity = _sum_codes(params, scratch.table, scratch.order[:size], scratch.node, scratch.left)
    best, best_subset, subset, left_weight = NO_SPLIT, 0, 0, 0.0
    for step in range(1, 1 << (size - 1)):
        index = count_bits(np.uint64((step & -step) - 1))
        subset ^= 1 << index
        sign, code = 1.0 if subset >> index & 1 else -1.0, scratch.order[index]
        for label in range(params.class_count):
            scratch.left[label] += sign * scratch.table[code, label]
        left_weight += sign * get_weight(scratch.table, code, params.class_count)
        if min(left_weight, weight - left_weight) >= params.min_leaf:
            gain = impurity - _compute_impurity(params.criterion, scratch.node, scratch.left, weight, left_weight)
            if gain > best + _TIE_TOLERANCE * abs(best):
                best, best_subset = max(gain, 0.0), subset
    for index in range(size if route >= 0 else 0):
        routes[route + scratch.order[index]] = 1 - (best_subset >> index & 1)
    return best


@subroutine
def _sort_by_key(order: UInt16s, size: int, keys: Floats) -> None:
    """Sort `order[:size]` by `keys` with Shellsort, which allocates no memory."""
    gap = 1
    while 3 * gap + 1 < size:
        gap = 3 * gap + 1
    while gap:
        for start in range(gap, size):
            code, index = order[start], start
            while index >= gap and keys[order[index - gap]] > keys[code]:
                order[index] = order[index - gap]
                index -= gap
            order[index] = code
        gap //= 3
