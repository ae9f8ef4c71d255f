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
    """The peers are told the separator, the marks and the date format."""
    print_header(f"Reading {ROWS:,} x 5, in seconds", "file", "nearkin", "pandas", "polars")
    table, plain, german = sales(ROWS), folder / "plain.csv", folder / "german.csv"
    pl.from_pandas(table).write_csv(plain, datetime_format="%F")
    grouped = table["price"].map("{:_.2f}".format).str.replace(".", ",").str.replace("_", ".")
    pl.from_pandas(table.assign(price=grouped)).write_csv(
        german, separator=";", decimal_comma=True, datetime_format="%d.%m.%Y"
    )
    for title, path, told, peer in (
        ("`2024-01-31,1650.5`", plain, {}, partial(pl.read_csv, plain, try_parse_dates=True)),
        ("`31.01.2024;1.650,5`", german, {"sep": ";", "decimal": ",", "thousands": "."}, None),
    ):
        seconds, frame = best_time(partial(nearkin.read_table, path))
        assert all((frame[name] == table[name]).all() for name in table)
        dates = {"parse_dates": ["sold"], "date_format": "%d.%m.%Y" if told else "%Y-%m-%d", "dtype": {"sold": str}}
        theirs = best_time(partial(pd.read_csv, path, **told, **dates))[0]
        print_row(title, seconds, theirs, best_time(peer)[0] if peer else "")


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
