"""Splink, behind the interface of ``near_duplicates`` and ``match_rows``.

Splink needs to be told its blocking rules and comparisons. These follow its quickstart, and are not tuned.
"""

import logging

import pandas as pd

# Pairs are compared if they agree in any of these expressions. The model is trained on the first two.
BLOCKS = {
    "febrl1": [("given_name", "surname"), ("date_of_birth",), ("soc_sec_id",), ("postcode",), ("address_1",)],
    "historical_50k": [("first_name", "surname"), ("dob", "birth_place"), ("postcode_fake",), ("surname", "dob")],
    "cora": [("substr(title, 1, 15)",), ("substr(author, 1, 10)", "year")],
    "fodors_zagats": [("substr(name, 1, 5)",), ("substr(addr, 1, 6)",)],
    "abt_buy": [("substr(name, 1, 6)",), ("right(name, 5)",)],
}
BLOCKS["febrl3"] = BLOCKS["febrl1"]
# These repeat other columns, which Splink's model would count twice.
REDUNDANT = ["full_name", "first_and_surname"]


def near_duplicates(name, table):
    linker = _trained(name, [table])
    pairs = linker.inference.predict(threshold_match_probability=0.5)
    clusters = linker.clustering.cluster_pairwise_predictions_at_threshold(pairs, 0.5).as_duckdbpyrelation().df()
    return pd.DataFrame({"group": clusters["cluster_id"], "id": clusters["unique_id"]})


def match_rows(name, left, right):
    """Splink gives all likely pairs, of which each row keeps its best."""
    pairs = _trained(name, [left, right]).inference.predict(threshold_match_probability=0.5).as_duckdbpyrelation().df()
    pairs = pairs.sort_values("match_weight", ascending=False)
    best = pairs.drop_duplicates("unique_id_l").drop_duplicates("unique_id_r")
    return pd.DataFrame({"left": best["unique_id_l"], "right": best["unique_id_r"]})


def _trained(name, tables):
    import splink.comparison_library as comparisons
    from splink import DuckDBAPI, Linker, SettingsCreator, block_on

    columns = tables[0].columns.difference(REDUNDANT)
    rules = [block_on(*block) for block in BLOCKS[name]]
    settings = SettingsCreator(
        link_type="dedupe_only" if len(tables) == 1 else "link_only",
        comparisons=[
            comparisons.JaroWinklerAtThresholds(column, [0.9, 0.7]).configure(term_frequency_adjustments=True)
            for column in columns
        ],
        blocking_rules_to_generate_predictions=rules,
    )
    database = DuckDBAPI()
    registered = []
    for label, table in zip("ab", tables, strict=False):
        texts = table[columns].convert_dtypes().astype("string").astype(object).where(table[columns].notna(), None)
        registered.append(database.register(texts.assign(unique_id=range(len(table))), dataset_display_name=label))
    linker = Linker(registered, settings, log_level=logging.ERROR)
    linker.training.estimate_probability_two_random_records_match(
        [block_on(*BLOCKS[name][0], *BLOCKS[name][1])], recall=0.5
    )
    linker.training.estimate_u_using_random_sampling(max_pairs=1e6, seed=0)
    for rule in rules[:2]:
        linker.training.estimate_parameters_using_expectation_maximisation(rule)
    return linker
