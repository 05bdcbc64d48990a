"""Measures the association of one column with several others, each over the rows in which both have a value.

A missing value is NaN or the code -1. Each kernel writes one row of `output` for each of `others`.
"""

import numpy as np

from dmql.common.array_types import Floats, Int32s, Int64s
from dmql.kernels.jit import atomic_load, kernel, subroutine


@kernel
def measure_contingency(
    order: Int64s, offsets: Int64s, codes: Int32s, others: Int64s, counts: Floats, output: Floats, stop_flag: Int64s
) -> None:
    """Write Cramér's V squared, the row count, the larger and the smaller number of categories, and the cross term.

    The cross term is V squared from pairs of different rows only, to which a single rare row adds nothing.

    Category c of the first column has the rows `order[offsets[c] : offsets[c + 1]]`. `counts` has two rows of zeros,
    with an element for each code and a last one for -1.
    """
    margins, cells = counts[0], counts[1]
    for index in range(len(others)):
        if atomic_load(stop_flag):
            return
        column, total, self_terms = codes[others[index]], 0.0, 0.0
        row_count = first_categories = second_categories = 0
        for row in order[offsets[0] :]:
            if column[row] >= 0:
                second_categories += margins[column[row]] == 0
                margins[column[row]] += 1
                row_count += 1
        for category in range(len(offsets) - 1):
            members = order[offsets[category] : offsets[category + 1]]
            for row in members:
                cells[column[row]] += 1
            size, squares = len(members) - cells[-1], 0.0
            cells[-1] = 0
            # Visit the nonzero cells through the codes or through the rows, whichever are fewer.
            is_dense = len(cells) < len(members)
            for position in range(len(cells) if is_dense else len(members)):
                code = position if is_dense else column[members[position]]
                if cells[code]:
                    squares += cells[code] * cells[code] / margins[code]
                    self_terms += cells[code] / margins[code] / size
                    cells[code] = 0
            if size:
                total += squares / size
                first_categories += 1
        margins[:] = 0
        smaller = min(first_categories, second_categories)
        output[index, 0], output[index, 1] = (total - 1) / (smaller - 1) if smaller > 1 else np.nan, row_count
        output[index, 2], output[index, 3] = max(first_categories, second_categories), smaller
        expected = (1 - first_categories / row_count) * (1 - second_categories / row_count) if row_count else 0.0
        output[index, 4] = (total - self_terms - expected) / max(smaller - 1, 1)


@kernel
def measure_variance_ratio(
    codes: Int32s, values: Floats, others: Int64s, totals: Floats, output: Floats, stop_flag: Int64s
) -> None:
    """Write the correlation ratio squared, the row count, the number of categories, 2, and the cross term.

    `totals` has a row of three elements for each category.
    """
    for index in range(len(others)):
        if atomic_load(stop_flag):
            return
        column, origin = values[others[index]], np.nan
        totals[:] = 0
        for row in range(len(codes)):
            if codes[row] >= 0 and not np.isnan(column[row]):
                # Subtracting the first value avoids cancellation, and gives a constant no variance.
                origin = column[row] if np.isnan(origin) else origin
                value = column[row] - origin
                totals[codes[row], 0] += 1
                totals[codes[row], 1] += value
                totals[codes[row], 2] += value * value
        row_count = total = squares = between = categories = self_terms = 0.0
        for category in range(len(totals)):
            size, subtotal = totals[category, 0], totals[category, 1]
            if size:
                row_count, total, categories = row_count + size, total + subtotal, categories + 1
                between += subtotal * subtotal / size
                squares += totals[category, 2]
        mean = total / max(row_count, 1.0)
        for category in range(len(totals)):
            size = totals[category, 0]
            if size:
                self_terms += (totals[category, 2] - 2 * mean * totals[category, 1]) / size + mean * mean
        between, squares = between - total * mean, squares - total * mean
        if categories < 2 or squares <= 0:
            squares = np.nan
        output[index, 0] = between / squares
        output[index, 1], output[index, 2], output[index, 3] = row_count, categories, 2
        output[index, 4] = (between - self_terms) / squares


@subroutine
def _center_ranks(counts: Floats, row_count: int) -> float:
    """Replace each code's count with its average rank minus the mean rank. Return the ranks' sum of squares."""
    below = squares = 0.0
    for code in range(len(counts)):
        count = counts[code]
        counts[code] = below + (count - row_count) / 2
        squares += count * counts[code] * counts[code]
        below += count
    return squares


@kernel
def measure_rank_correlation(
    first: Int32s, codes: Int32s, others: Int64s, ranks: Floats, output: Floats, stop_flag: Int64s
) -> None:
    """Write Spearman's coefficient and the row count. Codes ascend with values; `ranks` has two rows, by code."""
    for index in range(len(others)):
        if atomic_load(stop_flag):
            return
        second, row_count, products = codes[others[index]], 0, 0.0
        ranks[:] = 0
        for row in range(len(first)):
            if first[row] >= 0 and second[row] >= 0:
                ranks[0, first[row]] += 1
                ranks[1, second[row]] += 1
                row_count += 1
        squares = _center_ranks(ranks[0], row_count) * _center_ranks(ranks[1], row_count)
        for row in range(len(first)):
            if first[row] >= 0 and second[row] >= 0:
                products += ranks[0, first[row]] * ranks[1, second[row]]
        output[index, 0], output[index, 1] = products / np.sqrt(squares) if squares else np.nan, row_count
