import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nearkin


@pytest.mark.parametrize("method", ["knn", "shepard", "loess"])
def test_add_and_remove_equal_a_fresh_fit(run, flats, method):
    flags = f"--target rent --id flat --method {method}" + " --set normalize=false" * (method == "loess")
    flats["rent"] += np.sin(flats["area"]) * 30
    for name, rows in {"flats": flats[:60], "more": flats[60:], "fresh": flats.drop([7, 61])}.items():
        rows.to_csv(f"{name}.csv", index=False)
    run(f"fit flats.csv {flags} -o m.nearkin")
    assert json.loads(run("add m.nearkin more.csv --json").out)["ids"] == flats["flat"][60:].tolist()
    assert "Removed 2 rows; m.nearkin now holds 64" in run("remove m.nearkin 007 061").err
    pd.testing.assert_frame_equal(
        run("predict m.nearkin offers.csv").table, run(f"predict fresh.csv offers.csv {flags}").table
    )


@pytest.mark.parametrize("method", ["auto", "knn"])
def test_upsert_replaces_the_rows_with_known_ids(run, method):
    Path("a.csv").write_text("flat,town,area,rent\nA,Ulm,30,300.5\nB,Kiel,50,500.5\nC,Ulm,70,700.5\n")
    Path("b.csv").write_text("flat,town,area,rent\nB,Jena,50,900.5\nD,Ulm,90,100.5\n")
    run(f"fit a.csv --target rent --id flat --method {method} --set n_neighbors=1 -o m.nearkin")
    assert "now holds 4" in run("add m.nearkin b.csv --upsert").err
    assert run("explain m.nearkin b.csv").table[["id", "target"]].to_numpy().tolist() == [["B", 900.5], ["D", 100.5]]
    assert b"Kiel" not in Path("m.nearkin").read_bytes().replace(b"\0", b"")


def test_a_new_class_is_welcome_and_a_removed_one_is_gone(run, birds):
    run("fit birds.csv --target species -o m.nearkin")
    emperor = birds[:1].assign(species="Emperor", island="Ross", body_mass_g=30_000)
    emperor.rename(columns=str.upper).to_csv("emperor.csv", index=False)
    assert "run nearkin refit" in run("add m.nearkin emperor.csv").err
    facts = json.loads(run("info m.nearkin --json").out)
    assert (facts["rows"], facts["target"], facts["calibration_stale"]) == (310, "species", True)
    assert facts["classes"] == ["Adelie", "Chinstrap", "Emperor", "Gentoo"]
    assert facts["columns"]["island"]["type"] == "category"
    assert b"Ross" in Path("m.nearkin").read_bytes()
    run("remove m.nearkin 309")
    content = Path("m.nearkin").read_bytes()
    assert not any(word.encode(code) in content for word in ("Emperor", "Ross") for code in ("utf-8", "utf-32-le"))
    run("refit m.nearkin")
    assert re.search("rows +309\n.*calibration_stale +False", run("info m.nearkin").out, re.DOTALL)


def test_a_refused_change_leaves_the_file(run, refused, flats):
    run("fit flats.csv --target rent --id flat -o m.nearkin")
    run("fit flats.csv --target rent --id flat --method linear -o eager.nearkin")
    before = Path("m.nearkin").read_bytes()
    Path("bad.csv").write_text("flat,area,floor,rent\nx,50,1,500\ny,big,1,500\n")
    assert "bad.csv, row 3, column 'area'" in refused("add m.nearkin bad.csv")
    assert "flats.csv, row 2, column 'flat': the id '000' is in the model" in refused("add m.nearkin flats.csv")
    assert "no column 'rent'" in refused("add m.nearkin offers.csv")
    assert "'7'" in refused("remove m.nearkin 001 7")
    assert "cannot have rows added" in refused("add eager.nearkin flats.csv")
    assert Path("m.nearkin").read_bytes() == before


def test_a_model_from_python_needs_to_be_told_its_target(run, refused, flats):
    nearkin.save(nearkin.KNeighborsClassifier().fit(flats[["area"]], flats["rent"] > 500), "m.nearkin")
    Path("more.csv").write_text("dear,area\ntrue,70\n")
    assert "--target" in refused("add m.nearkin more.csv")
    assert json.loads(run("add m.nearkin more.csv --target dear --json").out)["ids"] == [66]
    assert nearkin.load("m.nearkin").classes_.tolist() == [False, True]
