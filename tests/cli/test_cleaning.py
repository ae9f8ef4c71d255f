import pandas as pd
import pytest

import nearkin

ROWS = [
    f"R{row};{'Oslo' if row < 15 else '=Lima'};{row * 2},50 €;"
    f"{'Yes' if row < 15 else 'No'};{row + 1}.01.2024;{row // 2}"
    for row in range(30)
]


def write(folder, changes, more=()):
    lines = ["key;city;price;cold;day;n", *(changes.get(row, line) for row, line in enumerate(ROWS)), *more]
    (folder / "t.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")


def test_fill_writes_cells_as_the_file_does_and_names_donors(folder, run):
    write(folder, {6: "R6;;NA;;7.01.2024;3", 22: "R22;=Lima;44,50 €;No;;"})
    result = run("fill t.csv --id key --donors donors.csv")
    cells = result.cells.to_numpy().tolist()
    assert [";".join(row) for at, row in enumerate(cells) if at not in (6, 22)] == ROWS[:6] + ROWS[7:22] + ROWS[23:]
    assert (cells[6][1], cells[6][3], cells[22][4]) == ("Oslo", "Yes", "2024-01-23")
    assert cells[22][5] in ("10", "11")  # The column climbs in steps, and passes 10.75 there.
    assert cells[6][2][:3] in ("12,", "13,")
    assert cells[6][2].endswith(" €")
    assert "5 cells in 5 columns" in result.err
    donors = pd.read_csv("donors.csv")
    assert set(donors["query"]) == {"R6", "R22"}
    assert {"R5", "R7"} <= set(donors.query("column == 'price'")["id"])


def test_fill_keeps_the_types_of_parquet_and_the_gaps_of_ignored_columns(run):
    table = nearkin.load_penguins().convert_dtypes()
    table.to_parquet("t.parquet")
    run("fill t.parquet --ignore sex -k 3 -o filled.parquet")
    filled = pd.read_parquet("filled.parquet")
    assert filled.columns[filled.isna().any()].tolist() == ["sex"]
    assert filled["body_mass_g"].dtype.kind == "i"


def test_outliers_come_with_their_reasons(folder, run):
    write(folder, {9: "R9;Oslo;18,50 €;Yes;10.01.2024;400"})
    every, top = run("outliers t.csv --id key").table, run("outliers t.csv --id key --top 2").table
    assert every["key"][every["outlier"]].tolist() == ["R9"]
    assert (len(top), top["key"][0], top["column"][0], top["score"][0]) == (2, "R9", "n", every["score"][9])
    assert top["neighbors"][0].startswith("R")


def test_duplicates_are_listed_with_what_differs(folder, run):
    write(folder, {})
    assert run("duplicates t.csv").table.columns[:5].tolist() == ["group", "id", "probability", "differs", "key"]
    write(folder, {}, ["R30;Olso;8,50 €;;5.01.2024;2"])
    found = run("duplicates t.csv --id key").cells
    assert found["id"].tolist() == ["R4", "R30"]
    assert found["differs"][1] == "city: 'Olso' vs 'Oslo'; cold: missing vs 'Yes'"


@pytest.mark.parametrize("command", ["fill", "outliers", "duplicates"])
def test_bad_input_is_refused(folder, refused, command):
    write(folder, {})
    assert "overwrite" in refused(f"{command} t.csv -o t.csv")
    assert "Did you mean 'city'" in refused(f"{command} t.csv --ignore cty")
    (folder / "empty.csv").write_text("a,b\n")
    assert "empty.csv" in refused(f"{command} empty.csv")
