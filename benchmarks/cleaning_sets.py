"""Load and score the public benchmarks of linkage and outliers. Each folder's manifest credits the sources."""

import json

import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.harness import DATA

SUITES = DATA.parent / "suites"


def sets_of(suite):
    """The entries of "linkage" or "outliers". There are none if the files are not at hand."""
    manifest = SUITES / suite / "manifest.json"
    entries = json.loads(manifest.read_text(encoding="utf-8")) if manifest.exists() else []
    return [{**entry, "folder": manifest.parent} for entry in entries]


def read(entry, part=""):
    return pd.read_csv(entry["folder"] / f"{entry['name']}{part}.csv.gz")


def outlier_auc(entry, outlier_scores):
    table = read(entry)
    is_outlier = table.pop("outlier")
    return roc_auc_score(is_outlier, outlier_scores(table))


def linkage_f1(entry, near_duplicates, match_rows):
    """F1 over pairs of rows. The two functions answer as nearkin's do, and name rows by position."""
    if entry["kind"] == "dedupe":
        table = read(entry)
        entities = table.pop("entity")
        found = near_duplicates(table)
        found = found.assign(entity=entities.to_numpy()[found["id"]])
        right = _pairs(found.groupby(["group", "entity"]).size())
        return 2 * right / (_pairs(found["group"].value_counts()) + _pairs(entities.value_counts()))
    left, right, truth = (read(entry, part) for part in ("_a", "_b", "_truth"))
    left_ids, right_ids = left.pop("id").to_numpy(), right.pop("id").to_numpy()
    matches = match_rows(left, right)
    found = set(zip(left_ids[matches["left"]], right_ids[matches["right"]], strict=True))
    return 2 * len(found & set(zip(truth["a"], truth["b"], strict=True))) / (len(found) + len(truth))


def _pairs(group_sizes):
    return int((group_sizes * (group_sizes - 1) // 2).sum())
