"""Reading a long CSV file beside pandas and polars, typing one record, and refusing a file past the limit.

python -m benchmarks.bench_reading [files] [record] [refusal]
"""

import gzip
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import nearkin
from benchmarks.harness import best_time, print_header, print_row

ROWS = 1_000_000


def sales(rows):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 1500, rows), "D"),
            "town": rng.choice(["Ulm", "Kiel", "Bad Ems", "Jena"], rows),
            "rooms": rng.integers(1, 9, rows),
            "area": rng.uniform(20, 150, rows).round(1),
            "price": rng.uniform(500, 9000, rows).round(2),
        }
    )


def files(folder):
    """The peers are told the separator and the marks. Pandas is also timed without parsing the dates."""
    columns = ("file", "nearkin", "pandas", "pandas, dates left as text", "polars")
    print_header(f"Reading {ROWS:,} rows, in seconds", *columns)
    table, path = sales(ROWS), folder / "table.csv"

    def compare(title, expected, date_format=None, **marks):
        seconds, frame = best_time(partial(nearkin.read_table, path))
        assert all((frame[name] == expected[name]).all() for name in expected)
        bare = best_time(partial(pd.read_csv, path, **marks))[0]
        polars = "" if marks else best_time(partial(pl.read_csv, path, try_parse_dates=True))[0]
        if date_format is None:
            print_row(title, seconds, bare, "", polars)
        else:
            dates = {"parse_dates": ["sold"], "date_format": date_format, "dtype": {"sold": str}}
            print_row(title, seconds, best_time(partial(pd.read_csv, path, **marks, **dates))[0], bare, polars)

    pl.from_pandas(table).write_csv(path, datetime_format="%F")
    compare("a date, a category and 3 numbers", table, "%Y-%m-%d")

    grouped = table["price"].map("{:_.2f}".format).str.replace(".", ",").str.replace("_", ".")
    german = pl.from_pandas(table.assign(price=grouped))
    german.write_csv(path, separator=";", decimal_comma=True, datetime_format="%d.%m.%Y")
    compare("the same, as `31.01.2024;1.650,5`", table, "%d.%m.%Y", sep=";", decimal=",", thousands=".")

    rng = np.random.default_rng(0)
    kinds = {"fractions": rng.normal(size=(ROWS, 8)), "integers": rng.integers(1000, size=(ROWS, 8))}
    for kind, values in kinds.items():
        numbers = pd.DataFrame(values).add_prefix("x")
        pl.from_pandas(numbers).write_csv(path)
        compare(f"8 columns of {kind}", numbers)


def record(_):
    print_header("Typing one record of 80 columns, half of them categories", "", "microseconds")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 40))).add_prefix("x")
    table = table.join(pd.DataFrame(rng.choice(list("abcde"), (200, 40))).add_prefix("c"))
    schema, encoding = nearkin.TableEncoder().fit(table)._layout()
    read = partial(schema.read, table.iloc[0].to_dict(), "TableEncoder", encoding.levels)
    print_row("from a dict", round(min(timeit.repeat(read, number=100)) * 1e4))


def refusal(folder):
    print_header("Refusing a gzipped CSV file of 210 million cells", "", "seconds", "peak MB")
    block = gzip.compress(
        pl.DataFrame(np.random.default_rng(0).integers(0, 99, (100_000, 10))).write_csv(include_header=False).encode()
    )
    (path := folder / "long.csv.gz").write_bytes(gzip.compress(b"a,b,c,d,e,f,g,h,i,j\n") + block * 210)
    # A child inherits its parent's peak, so a small process in between does the measuring.
    watcher = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    command = [sys.executable, "-S", "-c", watcher, sys.executable, "-m", "nearkin", "similar", path, "--like", "a=1"]
    seconds, result = best_time(partial(subprocess.run, command, capture_output=True, text=True), repeats=1)
    assert "past the limit" in result.stderr
    print_row("`nearkin similar`", seconds, round(int(result.stdout) / (1e6 if sys.platform == "darwin" else 1e3)))


def main(words=()):
    with tempfile.TemporaryDirectory() as folder:
        for part in (files, record, refusal):
            if not words or part.__name__ in words:
                part(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
