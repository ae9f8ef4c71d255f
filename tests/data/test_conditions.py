"""The one evaluator of ``where``, beside pandas' own comparisons."""

import numpy as np
import pandas as pd
import pytest

from nearkin.data.conditions import matching_rows
from nearkin.data.table import to_table

FRAME = pd.DataFrame(
    {
        "rent": [800, 1200, np.nan, 950.5],
        "town": ["Ayr", "Bath", None, "Ayr"],
        "size": pd.Categorical(["S", "L", "M", None], ["S", "M", "L"], ordered=True),
        "let": pd.to_datetime(["2024-01-31", "2024-03-01", None, "2023-12-25"]),
        "tenant": np.array([2**60, 2**60 + 1, 3, 4]),
        "share": np.array([0.1, 0.2, 0.3, 0.1], np.float32),
        "lift": [True, False, True, False],
    }
)


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        (None, [0, 1, 2, 3]),
        ({"rent": 800}, [0]),
        ({"rent": "$1,200"}, [1]),
        ({"rent": [None, 950.5]}, [2, 3]),
        ({"rent": (900, None)}, [1, 3]),
        ({"rent": lambda rent: rent < 1000, "town": "ayr"}, [0, 3]),
        ({"town": ("Bath", "Cork")}, [1]),
        ({"town": []}, []),
        ({"size": ("M", None)}, [1, 2]),
        ({"size": {"S", "L"}}, [0, 1]),
        ({"let": ("2024-01-01", pd.Timestamp("2024-02-01"))}, [0]),
        ({"tenant": 2**60 + 1}, [1]),
        ({"tenant": (2**60 + 1, None)}, [1]),
        ({"tenant": (4, 2**60)}, [0, 3]),
        ({"tenant": [3, 2**70]}, [2]),
        ({"share": 0.1}, [0, 3]),
        ({"lift": True}, [0, 2]),
        (lambda row: row["town"] is None, [2]),
    ],
)
def test_a_condition_picks_its_rows(where, rows):
    assert np.flatnonzero(matching_rows(to_table(FRAME), where)).tolist() == rows


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"rnt": 1}, "Did you mean 'rent'"),
        ({"rent": "cheap"}, "holds numbers"),
        ({"let": "soon"}, "holds dates"),
        ({"rent": (1, 2, 3)}, "low, high"),
        ({"size": ("S", "XL")}, "low, high"),
        ("rent > 3", "dict of conditions"),
    ],
)
def test_a_bad_condition_is_refused(where, message):
    with pytest.raises((ValueError, TypeError), match=message):
        matching_rows(to_table(FRAME), where)
