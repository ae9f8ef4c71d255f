"""A file, a data frame, a saved model and a case base read the same cells alike."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nearkin
from nearkin import CaseBase, CellWarning, TableEncoder, read_table
from nearkin.data.dates import parse_moment, parse_moments
from nearkin.data.spelling import parse_number, parse_numbers

STEPS = np.arange(14)
CLEAN = pd.DataFrame(
    {
        "price": 8000 + 137 * STEPS**2,
        "sold": pd.date_range("2024-01-10", periods=14),
        "month": pd.date_range("2021-01", periods=14, freq="MS"),
        "share": STEPS * 3 + 0.5,
        "at": [datetime.time(6 + step, 30) for step in STEPS],
        "lift": STEPS % 2 == 0,
    }
)
SPELLED = pd.DataFrame(
    {
        "price": [f"${price:,}" for price in CLEAN["price"]],
        "sold": CLEAN["sold"].dt.strftime("%d/%m/%Y"),
        "month": CLEAN["month"].dt.strftime("%Y-%m"),
        "share": [f"{step * 3},5 %" for step in STEPS],
        "at": [f"{6 + step:02}:30" for step in STEPS],
        "lift": ["TRUE", "FALSE"] * 7,
    }
)


@pytest.mark.filterwarnings("error")
def test_every_source_gives_the_clean_vectors(tmp_path):
    SPELLED.to_csv(tmp_path / "a.csv", index=False)
    expected = TableEncoder().fit_transform(CLEAN)
    periods = SPELLED.assign(month=CLEAN["month"].dt.to_period("M"))
    with pytest.warns(CellWarning, match="unlike other columns"):  # Dollars stand beside decimal commas.
        read = read_table(tmp_path / "a.csv"), read_table(SPELLED)
    for table in (SPELLED, periods, pl.from_pandas(SPELLED), *read):
        encoder = TableEncoder().fit(table)
        assert_allclose(encoder.transform(table), expected)
        for row in (SPELLED.iloc[3], CLEAN.iloc[3].to_dict(), next(CLEAN[3:].itertuples())):
            assert_allclose(encoder.transform(row), expected[3:4])


@pytest.mark.filterwarnings("error")
def test_a_case_base_reads_queries_as_it_read_its_cases(tmp_path):
    nearkin.save(CaseBase(SPELLED), tmp_path / "cases.nearkin")
    cases = nearkin.load(tmp_path / "cases.nearkin")
    asked = {"price": 8200, "sold": datetime.date(2024, 2, 5), "at": datetime.time(8, 40)}
    expected = CaseBase(CLEAN).retrieve(asked)
    for query in (asked, {"price": "$8,200", "sold": "05/02/2024", "at": "08:40"}):
        assert cases.retrieve(query)[["id", "similarity"]].equals(expected[["id", "similarity"]])
    assert expected["at"][0] == CLEAN["at"][expected["id"][0]]
    assert cases.reuse({"share": 2}, "at", k=2) == datetime.time(7)


def test_a_level_matches_in_another_case_and_an_unseen_one_is_named():
    encoder = TableEncoder().fit({"a": ["yes", "no", "New York", "ok", "OK"] * 2})
    assert_allclose(encoder.transform({"a": ["Yes", " new  york"]}), encoder.transform({"a": ["yes", "New York"]}))
    for word in ("maybe", "Ok"):
        with pytest.warns(CellWarning, match=word):
            encoder.transform({"a": word})


def test_a_second_file_is_read_like_the_models(tmp_path):
    (tmp_path / "a.csv").write_text("x;day\n1,5;31/01/2024\n1.650,5;01/02/2024\n")
    (tmp_path / "b.csv").write_text("x,day\n1.700,05/02/2024\n")
    encoder = TableEncoder().fit(read_table(tmp_path / "a.csv"))
    assert read_table(tmp_path / "b.csv", like=encoder).iloc[0].tolist() == [1700, pd.Timestamp("2024-02-05")]
    with pytest.warns(CellWarning, match="like=model"):
        encoder.transform(read_table(tmp_path / "b.csv", date_order="dmy"))


@given(st.lists(st.text("0123456789.,-+e \n", max_size=9), max_size=3), st.sampled_from(".,"))
def test_numbers_in_bulk_are_those_read_one_by_one(texts, mark):
    assert_array_equal(parse_numbers(texts, mark), [parse_number(text, mark) for text in texts])


@given(st.lists(st.datetimes(), max_size=3), st.sampled_from(["", "Z", "+00:00", "-05:30"]), st.sampled_from("T "))
def test_moments_in_bulk_are_those_read_one_by_one(moments, zone, gap):
    texts = [each.isoformat(gap) + zone for each in moments]
    clocks, offsets = parse_moments(texts, "dmy")
    assert clocks.tolist() == moments
    assert_array_equal(offsets, np.array([parse_moment(text)[1] for text in texts], float))


@pytest.mark.filterwarnings("error")
def test_na_is_a_level_in_a_frame_and_a_gap_in_a_file(tmp_path):
    regions = {"region": ["NA", "EMEA", "APAC", None]}
    encoder = TableEncoder().fit({"region": regions["region"] * 2})
    points = encoder.transform(regions)
    assert len(np.unique(points, axis=0)) == 4
    (tmp_path / "a.csv").write_text("region,n\nNA,1\nnull,2\n")
    assert_allclose(encoder.transform(read_table(tmp_path / "a.csv", like=encoder)), points[[0, 3]])


def test_a_query_in_another_currency_is_refused():
    encoder = TableEncoder().fit({"price": ["$5", "$7.50", "$9"]})
    assert_allclose(encoder.transform({"price": "5 USD"}), encoder.transform({"price": 5}))
    with pytest.raises(ValueError, match=r"holds '€5', but earlier rows were in \$"):
        encoder.transform({"price": "€5"})


def test_an_infinity_is_an_error_only_where_it_is_used(tmp_path):
    (tmp_path / "a.csv").write_text("x,ratio\n1.5,Inf\n2.5,0.5\n")
    frame = read_table(tmp_path / "a.csv")
    assert TableEncoder(column_types={"ratio": "ignore"}).fit_transform(frame).shape == (2, 1)
    with pytest.raises(ValueError, match="Row 0, column 'ratio' holds inf, not a finite number"):
        TableEncoder().fit(frame)
