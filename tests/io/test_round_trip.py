"""Any clean frame that pandas or polars writes comes back with the same header, rows and values."""

import datetime
import re
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas.testing import assert_frame_equal

import nearkin
from nearkin.io import delimited, frames

# Each of these once led a reader astray.
NAMES = ["# items", "% cover", "Total", "smoker", "a b c", "x,y", "größe", 'the "best"', "sum", "kg", "n;m", "^a$"]
WORDS = [
    *("Total", "average", "smoker", "BDL", "m", "kg", "None", "Zoë", "合計", "Marathon 2019", "Jun-01", "#2 pencil"),
    *("14 #B", "#WOW!", '5" nail', '"Hi" I said', "a,b", "a;b", "a|b", "a\tb", "two\nlines", "12 Elm St", "Note"),
]
START = datetime.datetime(1950, 1, 1)
MAKERS = [
    lambda random, rows: random.integers(0, 4, rows).tolist(),
    lambda random, rows: np.sort(random.integers(-1000, 10**9, rows)).tolist(),
    lambda random, rows: random.uniform(-5, 2000, rows).round(random.integers(1, 5)).tolist(),
    lambda random, rows: (random.integers(1, 999, rows) * 2.0 ** random.integers(-9, 9, rows)).tolist(),
    lambda random, rows: (random.random(rows) < 0.5).tolist(),
    lambda random, rows: [START + datetime.timedelta(days=each) for each in random.integers(0, 40_000, rows).tolist()],
    lambda random, rows: [START + datetime.timedelta(seconds=each) for each in random.integers(0, 3e9, rows).tolist()],
    lambda random, rows: [f"{each:04}" for each in random.integers(0, 999, rows)],
    *[lambda random, rows: random.choice(random.choice(WORDS, 4), rows).tolist()] * 3,
]
WRITERS = {
    "pandas.csv": lambda table, path: table.to_pandas().to_csv(path, index=False),
    "pandas.xlsx": lambda table, path: table.to_pandas().to_excel(path, index=False, engine="openpyxl"),
    "pandas.jsonl": lambda table, path: table.to_pandas().to_json(
        path, orient="records", lines=True, date_format="iso", double_precision=15
    ),
    "pandas.parquet": lambda table, path: table.to_pandas().to_parquet(path, index=False),
    "polars.csv": pl.DataFrame.write_csv,
    "polars.xlsx": pl.DataFrame.write_excel,
    "polars.jsonl": pl.DataFrame.write_ndjson,
    "polars.parquet": pl.DataFrame.write_parquet,
}


def clean_table(seed):
    random = np.random.default_rng(seed)
    rows, width = random.choice([1, 2, 3, 4, 5, 8, 30]), random.integers(1, 6)
    columns = {}
    for position, name in enumerate(random.choice(NAMES, width, replace=False).tolist()):
        cells = MAKERS[random.integers(len(MAKERS))](random, rows)
        # A row without any cell is no row, so the first column has no gaps.
        gaps = random.random(rows) < (0.3 if position and random.random() < 0.4 else 0)
        columns[name] = [None if gap else cell for cell, gap in zip(cells, gaps, strict=True)]
    # In a file of one column, nothing tells a separator from a character of the cells.
    return pl.DataFrame(
        columns if width > 1 or not re.search(r"[;|]|\\t", str(columns)) else columns | {"n": range(rows)}
    )


@pytest.mark.parametrize("name", WRITERS)
def test_a_clean_frame_comes_back(read, tmp_path, name):
    first_seed = 100 * list(WRITERS).index(name)
    for seed in range(first_seed, first_seed + (60 if name.endswith("csv") else 15)):
        table = clean_table(seed)
        WRITERS[name](table, tmp_path / name)
        columns, _ = read(tmp_path / name)
        assert list(columns.items()) == list(table.to_dict(as_series=False).items()), seed


@pytest.mark.parametrize(
    "ending", ["", "Total,,,,3.5,\n", '5" nail,,,,,\n', "x,,,,word,\n", "\n# the end\n", "x,007,,,,\n"]
)
def test_the_short_cuts_for_long_files_change_no_answer(saved, monkeypatch, ending):
    random = np.random.default_rng(0)
    table = pl.DataFrame(
        {
            "name": [
                f" Zoe\u0308 {row}" if row % 50 == 7 else "NA" if row % 90 == 3 else f"n{row}" for row in range(600)
            ],
            "count": random.integers(100, 999, 600),
            "day": [START.date() + datetime.timedelta(days=row) for row in range(600)],
            "third": random.integers(1001, 9999, 600) / 1000,
            "share": [3.5, *[0.0] * 598, None],
            "note": random.choice(["a,b", "c"], 600),
        }
    )
    path = saved(f"A title\n\n{table.write_csv(float_precision=3)}{ending}".encode())

    def outcome():
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            frame = nearkin.read_table(path, column_types={"share": "category"} if "word" in ending else None)
        return frame, [str(note.message) for note in notes]

    expected, notes = outcome()
    monkeypatch.setattr(delimited, "BATCH_BYTES", 15_000)
    monkeypatch.setattr(frames, "_MANY_ROWS", 500)
    quick, quick_notes = outcome()
    assert_frame_equal(quick, expected)
    assert quick_notes == notes
    assert isinstance(quick["day"][0], pd.Timestamp)


def test_a_long_file_with_few_rows_of_data_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "_MANY_ROWS", 500)
    path = tmp_path / "log.csv"
    path.write_text("name,x\n" + "".join(f"n{row},{row}\n" for row in range(100)) + "# no reading\n" * 600)
    with pytest.warns(nearkin.CellWarning, match="600 comments"):
        frame = nearkin.read_table(path)
    assert frame.to_dict("list") == {"name": [f"n{row}" for row in range(100)], "x": list(range(100))}
