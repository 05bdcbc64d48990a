"""Lists the public tables on which the accuracy of models is measured, and splits them reproducibly."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pandas as pd
from sklearn import datasets
from sklearn.model_selection import train_test_split

import dmql
from benchmarks.harness import get_data_path

_MAX_SINGLE_SPLIT_ROWS, _MIN_MINORITY_ROWS = 2_000, 200


@dataclass(frozen=True)
class LabelledTable:
    name: str
    load: Callable[[], pd.DataFrame]
    """Returns the features, and the column `target`."""
    has_classes: bool = True
    held_out: bool = False
    """Whether the table was excluded from all tuning."""

    def split_rows(self, small_table_splits: int = 3) -> list[tuple[pd.DataFrame, pd.DataFrame]]:
        """Return 70/30 splits into training and test rows. Few rows, or few outside the majority class, get several."""
        frame = self.load()
        is_rare = self.has_classes and len(frame) - frame.target.value_counts().max() < _MIN_MINORITY_ROWS
        seeds = range(small_table_splits if len(frame) < _MAX_SINGLE_SPLIT_ROWS or is_rare else 1)
        strata = frame.target if self.has_classes else None
        return [tuple(train_test_split(frame, test_size=0.3, random_state=seed, stratify=strata)) for seed in seeds]


def to_lightgbm_features(frame: pd.DataFrame) -> pd.DataFrame:
    """Return the features of `frame` in the types that LightGBM accepts, under names that it accepts."""
    features = frame.drop(columns="target")
    types = dict.fromkeys(features.select_dtypes("str"), "category")
    types |= dict.fromkeys(features.select_dtypes("datetime"), "int64")
    return features.astype(types).set_axis([f"x{index}" for index in range(features.shape[1])], axis=1)


def _load_file(name: str, target: str | int = -1, columns: str = "*", encoding: str = "") -> pd.DataFrame:
    """Return `columns` of the data file `name`. `target` is a column name or index."""
    options = f"with encoding '{encoding}'" if encoding else ""
    script = f"load :path as t {options}; select {columns} from t"
    frame = dmql.query(script, {"path": get_data_path(name)}).to_pandas()
    return frame.rename(columns={frame.columns[target] if isinstance(target, int) else target: "target"})


def _load_bundled(loader: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    return loader(as_frame=True).frame


_BIKESHARE = "* exclude (datetime, casual, registered), hour(datetime) as hour, isodow(datetime) as weekday, datetime"
_SUPERSTORE = '"Ship Mode", Segment, State, Region, Category, "Sub-Category", Sales, Quantity, Discount, Profit'

TABLES = (
    LabelledTable("telco churn", partial(_load_file, "telco_churn.csv", "Churn", "* exclude (customerID)")),
    LabelledTable("adult", partial(_load_file, "adult.data")),
    LabelledTable("pima diabetes", partial(_load_file, "diabetes.arff")),
    LabelledTable("breast cancer recurrence", partial(_load_file, "breast-cancer.arff")),
    LabelledTable("vote", partial(_load_file, "vote.arff")),
    LabelledTable("soybean", partial(_load_file, "soybean.arff")),
    LabelledTable("ionosphere", partial(_load_file, "outliers/ionosphere.csv.gz", "is_outlier")),
    LabelledTable("vowels", partial(_load_file, "outliers/vowels.csv.gz", "is_outlier")),
    LabelledTable("ames", lambda: _load_file("ames.csv", "SalePrice").iloc[:, 3:], has_classes=False),
    LabelledTable("bikeshare", partial(_load_file, "bikeshare.csv", "count", _BIKESHARE), has_classes=False),
    LabelledTable("white wine", partial(_load_file, "winequality-white.csv", "quality"), has_classes=False),
    LabelledTable("cpu", partial(_load_file, "cpu.arff"), has_classes=False),
    LabelledTable("vertebral", partial(_load_file, "outliers/vertebral.csv.gz", "is_outlier"), held_out=True),
    LabelledTable("satellite", partial(_load_file, "outliers/satimage-2.csv.gz", "is_outlier"), held_out=True),
    LabelledTable("wisconsin breast cancer", partial(_load_bundled, datasets.load_breast_cancer), held_out=True),
    LabelledTable("diabetes progression", partial(_load_bundled, datasets.load_diabetes), False, held_out=True),
    LabelledTable(
        "superstore", partial(_load_file, "superstore.csv", "Profit", _SUPERSTORE, "cp1252"), False, held_out=True
    ),
    LabelledTable(
        "earthquakes",
        partial(_load_file, "earthquakes.csv", "Magnitude", "Latitude, Longitude, Magnitude"),
        has_classes=False,
        held_out=True,
    ),
)
