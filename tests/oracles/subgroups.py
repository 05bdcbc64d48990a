"""Finds subgroups by brute force, evaluating every conjunction on every row in exact fractions."""

import operator
from fractions import Fraction
from itertools import combinations

_OPERATORS = {">=": operator.ge, "<=": operator.le, "=": operator.eq}


def mine_subgroups(rows, targets, max_length=3, count=1, overlap=Fraction(1, 2), top=10):
    """Return (description, count, share, quality), best first. `rows` are dicts of strings and small integers."""
    all_rows = frozenset(range(len(rows)))

    def compute_mean(members):
        return Fraction(sum(targets[index] for index in members), len(members))

    def compute_cover(conditions):
        return all_rows.intersection(*(members for *_, members in conditions))

    def is_significant(members, parent):
        gain = compute_mean(members) - compute_mean(parent)
        variance = sum((targets[index] - compute_mean(parent)) ** 2 for index in parent) / len(parent)
        error = variance * (len(parent) - len(members)) / (len(members) * len(parent))
        return gain >= (compute_mean(members) - baseline) / 10 and gain**2 >= 9 * error

    def is_redundant(members, other):
        if Fraction(len(members & other), len(members | other)) > overlap:
            return True
        rest = members - other
        excess = compute_mean(members) - baseline
        return compute_mean(members) - compute_mean(other) <= excess / 10 and (
            not rest or compute_mean(rest) - baseline < excess / 2
        )

    baseline, candidates = compute_mean(all_rows), []
    for length in range(1, max_length + 1):
        for conjunction in combinations(_iter_conditions(rows), length):
            if any(a[0] == b[0] and (a[1], b[1]) != (">=", "<=") for a, b in combinations(conjunction, 2)):
                continue
            members = compute_cover(conjunction)
            if len(members) < count or compute_mean(members) <= baseline:
                continue
            if length == 1 or all(
                is_significant(members, compute_cover(rest)) for rest in combinations(conjunction, length - 1)
            ):
                text = " and ".join(f"{name} {symbol} {value}" for name, symbol, value, _ in conjunction)
                candidates.append((text, members, (compute_mean(members) - baseline) * len(members) / len(rows)))
    selected = []
    for text, members, quality in sorted(candidates, key=lambda candidate: -candidate[2]):
        if overlap == 1 or not any(is_redundant(members, other) for _, other, _ in selected):
            selected.append((text, members, quality))
    return [(text, len(members), compute_mean(members), quality) for text, members, quality in selected[:top]]


def _iter_conditions(rows):
    for name in rows[0]:
        non_null = {index: row[name] for index, row in enumerate(rows) if row[name] is not None}
        values = sorted(set(non_null.values()))
        inner = [value for value in values[1:-1] if not isinstance(value, str)]
        for symbol, operands in ((">=", inner), ("<=", inner), ("=", values)):
            for value in operands:
                yield (
                    name,
                    symbol,
                    repr(value),
                    {index for index, x in non_null.items() if _OPERATORS[symbol](x, value)},
                )
        yield name, "is", "null", set(range(len(rows))) - set(non_null)
