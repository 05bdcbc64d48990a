"""The fast path that converts large pandas frames must equal pyarrow's conversion."""

import numpy as np
import pandas as pd
import pyarrow as pa

from dmql.backend.dataframes import to_arrow_table

ROWS = 100_003


def test_conversion_matches_pyarrow():
    numbers = np.arange(ROWS)
    frame = pd.DataFrame(
        {
            "flag": numbers % 3 == 0,
            "text": numbers.astype(str),
            "number": numbers / 7,
            "single": (numbers / 7).astype(np.float32),
            "with_nan": np.where(numbers == ROWS - 2, np.nan, numbers),
            "timestamp": numbers.astype("datetime64[s]"),
            "with_nat": pd.Series(numbers.astype("datetime64[us]")).mask(numbers == 5),
            "nullable": pd.array(numbers / 2, "Float64"),
        }
    )
    for variant in (frame, frame[::-1], frame[["flag", "number"]]):
        assert to_arrow_table(variant).equals(pa.Table.from_pandas(variant, preserve_index=False))


def test_a_later_edit_does_not_rvariant_the_rows():
    frame = pd.DataFrame({"number": np.ones(ROWS), "timestamp": np.zeros(ROWS, "datetime64[s]")})
    rows = to_arrow_table(frame)
    before = rows.slice(0, 1).to_pylist()
    frame.loc[0, "number"], frame.loc[0, "timestamp"] = 5.0, pd.Timestamp("2020-01-01")
    assert rows.slice(0, 1).to_pylist() == before
