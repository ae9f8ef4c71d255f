"""A made-up list of people with planted near copies."""

import numpy as np
import pandas as pd

SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]


def people_with_copies(rows, copies, seed=0):
    """The table, and each planted pair of positions. A copy has one or two slips."""
    random = np.random.default_rng(seed)

    def words(count, length):
        return np.array(["".join(each).title() for each in random.choice(SYLLABLES, (count, length))], object)

    table = pd.DataFrame(
        {
            "name": random.choice(words(200, 2), rows) + " " + random.choice(words(rows // 5, 3), rows),
            "city": random.choice(words(40, 4), rows),
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(random.integers(18_000, size=rows), "D"),
            "income": random.lognormal(10.5, 0.5, rows).round(2),
            "height": random.normal(172, 9, rows).round(1),
            "children": random.integers(4, size=rows).astype(float),
        }
    )
    originals = np.sort(random.choice(rows, copies, replace=False))
    records = table.iloc[originals].to_dict("records")
    for record in records:
        for name in random.choice(table.columns, random.integers(1, 3), replace=False):
            record[name] = _slip(record[name], random)
    table = pd.concat([table, pd.DataFrame(records)], ignore_index=True)
    return table.assign(row=np.arange(len(table))), np.column_stack([originals, rows + np.arange(copies)])


def _slip(cell, random):
    if random.random() < 0.3 or isinstance(cell, pd.Timestamp):
        return None
    if not isinstance(cell, str):
        return float(round(cell))
    at = random.integers(len(cell) - 1)
    return cell[:at] + random.choice(["x", "", cell[at + 1] + cell[at]]) + cell[at + 1 :]
