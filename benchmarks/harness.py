"""Time contenders side by side and print Markdown tables."""

import time
from pathlib import Path

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def best_time(work, repeats=3, budget=6.0):
    """The shortest of up to ``repeats`` runs, and the last result. Repeats stop once ``budget`` seconds are spent."""
    times = []
    while len(times) < repeats and sum(times) < budget:
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
