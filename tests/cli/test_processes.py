"""The commands as processes of their own, and on the real data sets."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nearkin
from nearkin.cli.model_files import locked

NEARKIN = [sys.executable, "-m", "nearkin"]


def test_help_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "nearkin", "--help"], capture_output=True)
    assert b"predict" in result.stdout
    assert not re.search(rb"\| +(numpy|polars|pandas|sklearn|numba|rich)\b", result.stderr)


def test_the_demo_writes_what_a_newcomer_can_go_on_with(shell, run):
    result = shell("demo -o out")
    assert float(re.search(r"not seen: ([\d.]+)%", result.out)[1]) > 95
    assert "Gorman" in result.out
    assert "<html" in Path("out/report.html").read_text(encoding="utf-8")
    assert len(run("predict out/penguins.nearkin out/penguins_new.csv").table) == 69


def test_two_adds_at_once_lose_no_rows(run, flats):
    run("fit flats.csv --target rent --id flat --method knn -o m.nearkin")
    flats[60:63].to_csv("a.csv", index=False)
    flats[63:].to_csv("b.csv", index=False)
    with locked(Path("m.nearkin")):
        adds = [
            subprocess.Popen([*NEARKIN, "add", "m.nearkin", f"{name}.csv"], stderr=subprocess.PIPE) for name in "ab"
        ]
        # Both are now past their start-up, and are let go together.
        assert all(b"Waiting" in each.stderr.readline() for each in adds)
    for each in adds:
        each.communicate()
        assert each.returncode == 0
    assert sorted(nearkin.load("m.nearkin").ids_) == flats["flat"].tolist()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_progress_and_a_readable_explanation(flats):
    flats["flat"] = "[red]\x1b]0;" + flats["flat"]
    flats.to_csv("flats.csv", index=False)
    screen, terminal = os.openpty()
    line = "explain flats.csv offers.csv --target rent --id flat --method knn --row 2"
    with subprocess.Popen(
        [*NEARKIN, *line.split()], stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(terminal)
        shown = b""
        try:
            while piece := os.read(screen, 4096):
                shown += piece
        except OSError:  # Linux reports the end of a terminal's output in this way.
            pass
    os.close(screen)
    assert b"Fitting 66 rows" in shown
    assert b"Query 2: prediction" in shown
    assert b"[red]\\x1b]0;062" in shown


def test_one_nn_on_letter_makes_the_known_errors(shell, shared):
    letter = pd.read_csv(shared / "data" / "letter.csv")
    letter[letter["split"] == "train"].to_csv("train.csv", index=False)
    test = letter[letter["split"] == "test"].to_csv(index=False)
    flags = "--target lettr --method knn --set n_neighbors=1 --set ties=first --ignore split --bare"
    result = shell(f"predict train.csv - {flags}", stdin=test)
    assert (result.table["prediction"] != result.table["lettr"]).sum() == 174
    assert not re.sub("Note: Compiling.*\n", "", result.err)


def test_raw_penguins(run, shared):
    raw = pd.read_csv(shared / "data" / "penguins_raw.csv", dtype=str, keep_default_na=False)
    raw.drop(raw.index[::5]).to_csv("train.csv", index=False)
    raw[::5].to_csv("new.csv", index=False)
    result = run("predict train.csv new.csv --target sex")
    assert "without 'Sex'" in result.err
    cells = result.cells
    assert cells[raw.columns].equals(raw[::5].reset_index(drop=True))
    assert (cells["prediction"] == cells["Sex"])[cells["Sex"] != "NA"].mean() > 0.8
    run("explain train.csv new.csv --target species -o why.parquet")
    why = pd.read_parquet("why.parquet")
    np.testing.assert_allclose(why.groupby("query")["weight"].sum(), np.ones(len(cells)))


def test_california(run, shared):
    houses = pd.read_csv(shared / "data" / "california_housing.csv.gz").sample(5000, random_state=0)
    houses[:4000].to_csv("train.csv.gz", index=False)
    houses[4000:].to_parquet("new.parquet")
    result = run("predict train.csv.gz new.parquet --target median_house_value").table
    truth = result["median_house_value"]
    assert ((result["prediction"] - truth) ** 2).mean() < 0.3 * truth.var()
    assert truth.between(result["lower"], result["upper"]).mean() == pytest.approx(0.9, abs=0.03)


def test_sms_spam(run, shared):
    messages = pd.read_csv(shared / "data" / "sms_spam.csv")
    messages[:4000].to_csv("train.csv", index=False)
    messages[4000:][["text"]].to_csv("new.csv", index=False)
    result = run("predict train.csv new.csv --target label --json")
    predictions = [record["prediction"] for record in json.loads(result.out)]
    assert (messages["label"][4000:] == predictions).mean() > 0.97


def test_meuse_matches_gstat(run, shared):
    flags = "--x x --y y --value zinc --cell-size 40 --bounds 178440 329600 181560 333760"
    cells = run(f"grid {flags}", shared / "data" / "meuse.csv").table
    reference = pd.read_csv(shared / "reference" / "idw_meuse_grid.csv")
    joined = reference.merge(cells, on=["x", "y"])
    assert len(joined) == len(reference)
    np.testing.assert_allclose(joined["zinc"], joined["idp2_all"], rtol=1e-9)


def test_cars93(run, shared):
    path = shared / "data" / "cars93.csv"
    found = run("similar", path, "--like", "AirBags=None", "Type=Van", "Price=19", "--id", "Make").cells
    assert found.loc[0, ["id", "AirBags"]].tolist() == ["Mazda MPV", "None"]
    assert "row 58, column 'Cylinders' holds 'rotary'" in run("predict --target Price", path, path).err
