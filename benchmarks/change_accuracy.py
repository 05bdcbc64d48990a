"""Measures how often `mine changes` lists a planted cause first, and how often pure noise gives no cause."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

import dmql

_CARDINALITIES = {"region": 4, "channel": 3, "segment": 5, "product": 8, "plan": 2, "store": 12}
_CAUSE_ATTRIBUTES = ("region", "channel", "segment", "product")


@dataclass(frozen=True)
class Scenario:
    name: str
    measure: str
    draw_amounts: Callable[[np.random.Generator, int], np.ndarray]
    value_factor: float = 1
    """Multiplies the amounts of the cause's rows after the change."""
    volume_factor: float = 1
    """Multiplies the number of those rows."""
    held_out: bool = False


SCENARIOS = (
    Scenario("sum, gamma amounts double", "sum(amount)", lambda random, size: random.gamma(2, 50, size), 2),
    Scenario(
        "sum, log-normal (1.5), 70% of rows vanish",
        "sum(amount)",
        lambda random, size: random.lognormal(3, 1.5, size),
        1,
        0.3,
    ),
    Scenario("count, 60% of rows vanish", "count(*)", lambda random, size: np.ones(size), 1, 0.4),
    Scenario(
        "average, normal amounts fall by 15%", "avg(amount)", lambda random, size: random.normal(100, 20, size), 0.85
    ),
    Scenario(
        "sum, Pareto (1.5) amounts grow fivefold", "sum(amount)", lambda random, size: 1 + random.pareto(1.5, size), 5
    ),
    Scenario(
        "ratio, log-normal (1) amounts fall by 60%",
        "sum(amount) / sum(cost)",
        lambda random, size: random.lognormal(3, 1, size),
        0.4,
        held_out=True,
    ),
    Scenario(
        "sum, Student's t (3) amounts of both signs triple",
        "sum(amount)",
        lambda random, size: 2 + random.standard_t(3, size),
        3,
        held_out=True,
    ),
)


def generate_rows(
    scenario: Scenario, seed: int, cause_length: int, row_count: int = 40_000
) -> tuple[pd.DataFrame, set[str]]:
    """Return the rows of two versions and the conditions of their cause. All rows also grow in number and amount."""
    random = np.random.default_rng(seed)
    columns = {name: random.integers(count, size=row_count) for name, count in _CARDINALITIES.items()}
    is_after = random.random(row_count) < random.uniform(0.45, 0.6)
    cause = {
        str(name): random.integers(_CARDINALITIES[name])
        for name in random.choice(_CAUSE_ATTRIBUTES, cause_length, replace=False)
    }
    is_changed = np.logical_and.reduce(
        [is_after & bool(cause), *(columns[name] == code for name, code in cause.items())]
    )
    amounts = scenario.draw_amounts(random, row_count) * np.where(is_after, random.uniform(0.95, 1.1), 1)
    labels = np.array([f"v{code}" for code in range(max(_CARDINALITIES.values()))])
    frame = pd.DataFrame({name: labels[codes] for name, codes in columns.items()}).assign(
        age=random.integers(18, 80, row_count),
        version=1 + is_after,
        amount=amounts * np.where(is_changed, scenario.value_factor, 1),
        cost=random.gamma(4, 10, row_count),
    )
    is_retained = ~is_changed | (random.random(row_count) < scenario.volume_factor)
    return frame[is_retained], {f"{name} = 'v{code}'" for name, code in cause.items()}


def is_correct(scenario: Scenario, seed: int, cause_length: int) -> bool:
    """Return whether the first row is exactly the planted cause or, if `cause_length` is 0, there is no row."""
    frame, expected = generate_rows(scenario, seed, cause_length)
    statement = f"mine changes from t analyze {scenario.measure} for new where version = 2 versus old where version = 1"
    descriptions = dmql.query(statement, t=frame).to_arrow()["description"].to_pylist()
    return (set(descriptions[0].split(" and ")) if descriptions else set()) == expected


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.change_accuracy")
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1000, help="seeds below 1000 were used for tuning")
    parser.add_argument("--skip-held-out", action="store_true", help="skip the held-out scenarios, for tuning")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.runs)
    print("| Scenario | Runs | The cause is first | Noise gives no cause |\n|---|---:|---:|---:|")
    for held_out in (False,) if arguments.skip_held_out else (False, True):
        scenarios, total = [scenario for scenario in SCENARIOS if scenario.held_out == held_out], np.zeros(3, int)
        for index, scenario in enumerate(scenarios):
            runs = list(enumerate(seeds[index :: len(scenarios)]))
            found = sum(is_correct(scenario, seed, 1 + number % 2) for number, seed in runs)
            rejected = sum(is_correct(scenario, seed, 0) for _, seed in runs)
            total += (len(runs), found, rejected)
            print(f"| {scenario.name} | {len(runs)} | {found} | {rejected} |", flush=True)
        print(f"| **all{' held-out' * held_out} scenarios above** | {' | '.join(map(str, total))} |")


if __name__ == "__main__":
    main()
