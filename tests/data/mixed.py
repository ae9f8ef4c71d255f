"""A generated table with every kind of column, and targets that depend on a few of them."""

import numpy as np
import pandas as pd

WORDS = ["late", "broken", "fine", "quick", "cheap", "parcel", "box", "driver", "again", "thanks", "never", "good"]


def mixed_table(rows=240, seed=0, text=False):
    r = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "ticket": [f"T{seed}-{row}" for row in range(rows)],
            "size": r.normal(size=rows),
            "noise": r.normal(size=rows),
            "weight": r.integers(1, 900, rows),
            "urgent": r.random(rows) < 0.3,
            "colour": r.choice(["red", "green", "blue"], rows),
            "shop": r.choice([f"shop{at}" for at in range(30)], rows),
            "grade": pd.Categorical(r.choice(["low", "mid", "high"], rows), ["low", "mid", "high"], ordered=True),
            "sent": pd.Timestamp("2020-01-01") + pd.to_timedelta(r.integers(900, size=rows), unit="D"),
            "lat": r.uniform(50, 52, rows),
            "lon": r.uniform(-1, 1, rows),
            "planet": "Earth",
        }
    )
    numbers = 2 * X["size"] + 2 * (X["colour"] == "red") + X["shop"].str.len() + r.normal(0, 0.3, rows)
    if text:
        X["remark"] = [" ".join(r.choice(WORDS, 6)) for _ in range(rows)]
    for name in ("size", "colour", "sent", "grade"):
        X.loc[r.random(rows) < 0.03, name] = None
    return X, numbers.to_numpy(), np.array(["small", "medium", "large"])[np.digitize(numbers, [5.5, 7.5])]
