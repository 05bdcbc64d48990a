import json

import numpy as np
import pyarrow as pa

from tests.support import to_rows

WEATHER = """
    create table weather as select * from (values
      ('sunny', 'hot', 'high', false, 85, 85, 'no'), ('sunny', 'hot', 'high', true, 80, 90, 'no'),
      ('overcast', 'hot', 'high', false, 83, 86, 'yes'), ('rainy', 'mild', 'high', false, 70, 96, 'yes'),
      ('rainy', 'cool', 'normal', false, 68, 80, 'yes'), ('rainy', 'cool', 'normal', true, 65, 70, 'no'),
      ('overcast', 'cool', 'normal', true, 64, 65, 'yes'), ('sunny', 'mild', 'high', false, 72, 95, 'no'),
      ('sunny', 'cool', 'normal', false, 69, 70, 'yes'), ('rainy', 'mild', 'normal', false, 75, 80, 'yes'),
      ('sunny', 'mild', 'normal', true, 75, 70, 'yes'), ('overcast', 'mild', 'high', true, 72, 90, 'yes'),
      ('overcast', 'hot', 'normal', false, 81, 75, 'yes'), ('rainy', 'mild', 'high', true, 71, 91, 'no')
    ) as days(outlook, temperature, humidity, windy, degrees, percent, play);
    create view nominal as select * exclude (degrees, percent) from weather;
    create view measured as select outlook, degrees as temperature, percent as humidity, windy, play from weather;
"""


def register_columns(db, name, **columns):
    db.register(name, pa.table(columns))


def format_method(estimator):
    """Return the `using` clause, with few trees for an ensemble."""
    has_trees = any(option.name == "max_trees" for option in estimator.options)
    return f"using {estimator.name}{' with max_trees 15' * has_trees}"


def read_metrics(result):
    return dict(to_rows(result if result.columns == ["metric", "value"] else result["metrics"]))


def export_model_json(db, name, directory):
    """Return the `model` object of the exported JSON file."""
    db.execute(f"export model {name} to :path with overwrite", {"path": directory / "saved.json"})
    return json.loads((directory / "saved.json").read_text())["model"]


def make_noisy_table(row_count, seed, *, missing=0.1, classes=3, kinds="abcd"):
    """Return two numeric and two categorical features with NULLs, and a `label` and `amount` that depend on them."""
    random = np.random.default_rng(seed)
    x, n = random.normal(size=row_count).round(2), random.integers(0, 7, row_count)
    kind, side = random.integers(len(kinds), size=row_count), random.integers(2, size=row_count)
    amount = 2 * x + (kind == 1) * n - 2 * side + random.normal(size=row_count)
    columns = {"x": x, "n": n, "kind": np.array(list(kinds))[kind], "side": np.array(["left", "right"])[side]}
    columns = {name: pa.array(values, mask=random.random(row_count) < missing) for name, values in columns.items()}
    label = np.digitize(amount, np.quantile(amount, np.arange(1, classes) / classes))
    return pa.table(columns | {"label": [f"c{index}" for index in label], "amount": amount})
