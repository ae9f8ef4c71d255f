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


def test_fill_keeps_every_row_and_invents_no_cell(folder, run):
    lines = [f"Person {row},{row},{row * 2}.5" for row in range(40)] + [f"Newcomer {row},," for row in range(12)]
    lines[0], lines[5] = "Person 0,0,#DIV/0!", ",5,"
    (folder / "t.csv").write_text("\n".join(["name,x,v", *lines]))
    result = run("fill t.csv")
    assert result.cells["name"].tolist() == [line.split(",")[0] for line in lines]
    assert result.cells["v"].str.fullmatch(r"\d+\.\d").all()
    assert "'name' seems to identify" in result.err


@pytest.mark.parametrize("command", ["fill", "outliers"])
@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_a_total_is_written_back_but_not_learned_from(run, command, ending):
    rows = [["north", 10, 1], ["south", 20, None], ["north", 30, 3], ["south", 40, 4], ["Total", 100, 8]]
    table = pd.DataFrame(rows, columns=["side", "a", "b"])
    getattr(table, "to_csv" if ending == "csv" else "to_excel")(f"t.{ending}", index=False)
    run(f"{command} t.{ending} -o out.{ending}")
    written = pd.read_csv("out.csv") if ending == "csv" else pd.read_excel("out.xlsx", engine="openpyxl")
    pd.testing.assert_frame_equal(written[table.columns].where(table.notna()), table, check_dtype=False)
    assert 1 <= written["b"][1] <= 4 if command == "fill" else pd.isna(written["score"][4])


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


def test_the_results_of_duplicates_keep_their_names(run):
    pd.DataFrame({"group": ["a", "b", "a"], "x": [1.5, 7.25, 1.5]}).to_excel("t.xlsx", index=False)
    run("duplicates t.xlsx -o out.xlsx")
    assert pd.read_excel("out.xlsx", engine="openpyxl")[["group", "id", "row_group"]].to_numpy().tolist() == [
        [0, 0, "a"],
        [0, 2, "a"],
    ]


def test_match_pairs_the_rows_of_two_files(folder, run, refused):
    (folder / "a.csv").write_text(
        "no,name,city\n007,Ada Byron,London\n008,Alan Turing,Wilmslow\n009,Grace Hopper,Troy\n"
    )
    (folder / "b.csv").write_text(
        "member;City;Name\nM1;Troy;Hopper, Grace\nM2;Bonn;Emmy Noether\nM3;London;Ada Bryon\n"
    )
    result = run("match a.csv b.csv --id no --right-id member")
    assert result.cells[["left", "right", "right_Name"]].to_numpy().tolist() == [
        ["007", "M3", "Ada Bryon"],
        ["009", "M1", "Hopper, Grace"],
    ]
    assert "Matched 2 of 3 rows" in result.err
    assert "b.csv has no column 'no'" in refused("match a.csv b.csv --id no")
    assert "overwrite" in refused("match a.csv b.csv -o b.csv")
    assert "threshold" in refused("match a.csv b.csv --threshold 2")


@pytest.mark.parametrize("command", ["fill", "outliers", "duplicates"])
def test_bad_input_is_refused(folder, refused, command):
    write(folder, {})
    assert "overwrite" in refused(f"{command} t.csv -o t.csv")
    assert "Did you mean 'city'" in refused(f"{command} t.csv --ignore cty")
    (folder / "empty.csv").write_text("a,b\n")
    assert "empty.csv" in refused(f"{command} empty.csv")
