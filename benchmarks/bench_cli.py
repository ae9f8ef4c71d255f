"""Time and memory for predicting a long table on the command line.

python -m benchmarks.bench_cli [ROWS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.harness import print_header, print_row

BLOCK = 500_000
# Time grows with k, which is not what is measured here.
SETTINGS = ["--set", "n_neighbors=10", "--set", "local_model=mean"]


def nearkin(*words):
    """Run a command. Returns its seconds, its CPU seconds and its peak resident memory in MB."""
    # A child inherits its parent's peak, so a small process in between does the measuring.
    watcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
    )
    command = [sys.executable, "-S", "-c", watcher, sys.executable, "-m", "nearkin", *map(str, words)]
    start = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    cpu, peak = map(float, result.stdout.split())
    return time.perf_counter() - start, cpu, peak / (1e6 if sys.platform == "darwin" else 1e3)


def flats(rows, seed):
    rng = np.random.default_rng(seed)
    area, floor, lift = rng.uniform(20, 150, rows).round(1), rng.integers(0, 12, rows), rng.integers(0, 2, rows)
    return pl.DataFrame(
        {
            "flat": pl.Series(np.arange(rows) + seed * BLOCK).cast(pl.String).str.zfill(9),
            "area": area,
            "floor": floor,
            "lift": pl.Series(["no", "yes"]).gather(lift),
            "rent": (10 * area + 20 * floor * lift + rng.normal(0, 30, rows)).round(),
        }
    )


def streaming(rows):
    print_header(f"Predicting {rows:,} rows from 5,000", "input and output", "columns", "CPU seconds", "peak MB", "R²")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flats(5000, 999).write_csv(folder / "train.csv")
        with (folder / "new.csv").open("wb") as file:
            for start in range(0, rows, BLOCK):
                flats(min(BLOCK, rows - start), start // BLOCK).write_csv(file, include_header=not start)
        pl.scan_csv(folder / "new.csv", schema_overrides={"flat": pl.String}).sink_parquet(folder / "new.parquet")
        nearkin("fit", folder / "train.csv", "--target", "rent", "--id", "flat", "-o", folder / "m.nearkin", *SETTINGS)
        nearkin("predict", folder / "m.nearkin", folder / "train.csv")
        for ending, flags, scan in (("csv", [], pl.scan_csv), ("parquet", ["--bare"], pl.scan_parquet)):
            output = folder / f"out.{ending}"
            _, seconds, peak = nearkin("predict", folder / "m.nearkin", folder / f"new.{ending}", "-o", output, *flags)
            rent = pl.col("rent")
            score = 1 - ((pl.col("prediction") - rent) ** 2).mean() / rent.var()
            count, r2 = scan(output).select(pl.col("prediction").count(), r2=score).collect().row(0)
            assert count == rows and r2 > 0.98
            print_row(ending, "`--bare`" if flags else "with uncertainty", seconds, round(peak), r2)
            output.unlink()


if __name__ == "__main__":
    streaming(int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
