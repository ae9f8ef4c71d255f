import datetime
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearkin import CaseBase, load, save

TREE = {"car": {"small": ["mini", "hatch"], "large": ["saloon"]}, "truck": ["van"]}


@pytest.fixture
def flats():
    return pd.DataFrame(
        {
            "name": ["a", "b", "c", "d", "e"],
            "area": [40, 50, 60, 80, 90],
            "floor": [1.0, np.nan, 3.0, 5.0, 2.0],
            "district": ["north", "south", "north", "None", None],
            "lift": [False, True, False, True, True],
            "built": pd.to_datetime(["2000-01-01", "2000-01-11", "2000-01-21", None, "2000-02-10"]),
            "rent": [600.0, 700.0, 800.0, 1000.0, 1100.0],
        }
    )


def scores(base, query, **options):
    found = base.retrieve(query, k=len(base), **options)
    return dict(sorted(zip(found["id"], found["similarity"], strict=True)))


def local(values, similarity, asked, **options):
    base = CaseBase({"x": values}, similarities=similarity and {"x": similarity}, **options)
    return list(scores(base, {"x": asked}).values())


@given(st.integers(0, 10_000), st.integers(2, 30), st.integers(1, 8))
def test_ranking_equals_the_formula(seed, count, k):
    r = np.random.default_rng(seed)
    table = pd.DataFrame({"u": r.normal(size=count), "v": r.normal(size=count), "c": r.choice(list("pqr"), count)})
    table.loc[2:, "v"] = table["v"][2:].mask(r.random(count - 2) < 0.3)
    weights = dict(zip("uvc", r.uniform(0.1, 3, 3), strict=True))
    query = {"u": r.normal(), "v": r.normal(), "c": "p"}
    expected = []
    for case in table.to_dict("records"):
        parts = {"c": case["c"] == "p"}
        for name, gap in {"u": abs(query["u"] - case["u"]), "v": max(query["v"] - case["v"], 0)}.items():
            parts[name] = 0 if np.isnan(case[name]) else max(0, 1 - gap / (table[name].max() - table[name].min()))
        expected.append(sum(weights[name] * parts[name] for name in parts) / sum(weights.values()))
    found = CaseBase(table, weights=weights, similarities={"v": "at_least"}).retrieve(query, k)
    np.testing.assert_allclose(found["similarity"], np.sort(expected)[::-1][:k], atol=1e-11)
    np.testing.assert_allclose(found["similarity"], np.array(expected)[found["id"]], atol=1e-11)


@pytest.mark.parametrize(
    ("values", "similarity", "asked", "expected"),
    [
        ([0, 4, 10], None, 4, [0.6, 1, 0.4]),
        ([0, 4, 10], "at_least", 4, [0.6, 1, 1]),
        ([0, 4, 10], "at_most", "4", [1, 1, 0.4]),
        ([0, 4, 10], ("linear", 5), 4, [0.2, 1, 0]),
        ([0, 4, 10], "equal", 4.0, [0, 1, 0]),
        ([7, 7], None, 7, [1, 1]),
        ([7, 7], None, 8, [0, 0]),
        ([0, 4e200, 10e200], None, 4e200, [0.6, 1, 0.4]),
        ([True, False, None], None, True, [1, 0, 0]),
        (["a", "b"], None, "unseen", [0, 0]),
        (["4", "6", "a", "b"], None, 4, [1, 0, 0, 0]),
        (["2020-01-01", "2020-01-05", "2020-01-11"], None, datetime.date(2020, 1, 5), [0.6, 1, 0.4]),
        (["2020-01-01", "2020-01-05", "2020-01-11"], ("at_most", 12), "2020-01-05", [1, 1, 0.5]),
        (pd.Categorical(["S", "L", "M"], ["S", "M", "L"], ordered=True), "at_least", "L", [0, 1, 0.5]),
        (["a", "b", "c"], {("b", "a"): 0.7}, "a", [1, 0.7, 0]),
        (["a", "b", "c"], {"a": {"b": 0.2}, "b": {"a": 0.9}}, "a", [1, 0.2, 0]),
        (["a", "b", "c"], {"a": {"b": 0.2}, "b": {"a": 0.9}}, "b", [0.9, 1, 0]),
        (["mini", "hatch", "saloon", "van", "boat"], ("taxonomy", TREE), "mini", [1, 2 / 3, 1 / 3, 0, 0]),
        (["mini", "hatch", "saloon", "van", "boat"], ("taxonomy", TREE), "small", [1, 1, 0.4, 0, 0]),
        (["Paper jam!", "no paper in tray", "", "toner"], "text", "paper JAM", [1, 8**-0.5, 0, 0]),
        ([1, 2, None], lambda asked, held: min(asked, held) / max(asked, held), 4, [0.25, 0.5, 0]),
    ],
)
def test_each_kind_of_similarity(values, similarity, asked, expected):
    assert local(values, similarity, asked) == pytest.approx(expected)


def test_a_word_among_numbers_can_be_asked_for():
    with pytest.warns(UserWarning, match="rotary"):
        base = CaseBase({"x": ["4", "6", "8", "4", "rotary"]})
    assert list(scores(base, {"x": "rotary"}).values()) == [0, 0, 0, 0, 1]
    assert list(scores(base, {"x": 6}).values()) == [0.5, 1, 0.5, 0.5, 0]


def test_a_partial_query_is_scored_on_its_own_attributes():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 20))).add_prefix("a")
    query = {"a3": 0.1, "a17": -0.4}
    assert scores(CaseBase(table), {**query, "a5": None, "a6": np.nan}) == scores(CaseBase(table[list(query)]), query)


@pytest.mark.parametrize("asked", [55, 1e6])
def test_a_missing_cell_ranks_last_and_changes_no_other_score(asked):
    whole = CaseBase({"x": [55, 10, 30, 90]})
    holed = CaseBase({"x": [None, 10, 30, 90]})
    assert holed.retrieve({"x": asked})["id"].tolist()[-1] == 0
    assert scores(holed, {"x": asked}) == {**scores(whole, {"x": asked}), 0: 0}


def test_beyond_every_case_the_nearest_still_comes_first():
    assert CaseBase({"x": [10, 90, 30]}).retrieve({"x": 1e6})["id"].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ({"district": "north"}, "ac"),
        ({"district": "None"}, "d"),
        ({"district": None}, "e"),
        ({"district": ["south", "None"], "lift": True}, "bd"),
        ({"floor": (2, None)}, "cde"),
        ({"floor": [1, 5]}, "ad"),
        ({"built": (None, "2000-01-11")}, "ab"),
        ({"floor": lambda floor: floor < 3}, "ae"),
        (lambda case: case["floor"] is None or case["rent"] > 1000, "be"),
        ({"district": "west"}, ""),
    ],
)
def test_filters_choose_cases_and_leave_scores_alone(flats, where, names):
    base = CaseBase(flats, id_column="name")
    everything = scores(base, {"area": 55})
    assert scores(base, {"area": 55}, where=where) == {name: everything[name] for name in names}


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_results_come_in_the_callers_kind_of_table(flats, convert):
    table = convert(flats)
    base = CaseBase(table, id_column="name", weights={"area": 3})
    query = {"area": 52, "district": "south", "floor": 2, "built": "2000-01-05"}
    found, parts = base.retrieve(query, 3), base.breakdown(query, 3)
    assert type(found) is type(parts) is type(base.to_frame()) is type(table)
    assert len(base.retrieve(query, where={"area": 0})) == len(base.breakdown(query, where={"area": 0})) == 0
    found, parts = (each if isinstance(each, pd.DataFrame) else each.to_pandas() for each in (found, parts))
    assert list(found) == ["id", "similarity", *flats]
    assert found["id"].tolist() == ["b", "a", "c"]
    np.testing.assert_allclose(parts.groupby("id", sort=False)["contribution"].sum(), found["similarity"])
    assert parts["weight"][:4].tolist() == pytest.approx([0.5, 1 / 6, 1 / 6, 1 / 6])
    assert parts["similarity"][:4].tolist() == pytest.approx([0.96, 1, 0, 0.85])


def test_columns_named_like_the_results_are_kept():
    table = {"id": ["x", "y"], "similarity": [5, 6], "case_id": [1, 2]}
    headings = ["id", "similarity", "case_case_id", "case_similarity", "case_id"]
    assert list(CaseBase(table).retrieve({"similarity": 5})) == headings
    assert list(CaseBase(table, id_column="id").retrieve({"similarity": 5})) == headings[:2] + headings[3:]


def test_an_explanation_and_a_breakdown_show_cells_as_they_are():
    base = CaseBase({"contribution": ["a", "b"], "sold": [True, False], "count": [1, 0]})
    assert "case_contribution" in repr(base.explain({"contribution": "a"}, "count"))
    assert list(map(repr, base.breakdown({"sold": True, "count": 1}, k=1)["value"])) == ["True", "1"]


def test_single_precision_cells_equal_the_numbers_that_were_typed():
    base = CaseBase(pd.DataFrame({"x": np.float32([0.1, 0.2, 0.3])}))
    base.retain({"x": 0.2})
    assert scores(base, {"x": 0.2}, where={"x": 0.2}) == {1: 1, 3: 1}
    assert list(scores(base, {"x": 0.2}, where={"x": (None, 0.2)})) == [0, 1, 3]


def test_reuse_adapts_to_a_linear_rule_even_beyond_the_cases():
    r = np.random.default_rng(0)
    table = pd.DataFrame({"x": r.uniform(0, 10, 60), "t": 1.7e9 + r.uniform(0, 9, 60), "c": r.choice(["p", "q"], 60)})
    table["y"] = 3 * table["x"] - 2 * (table["t"] - 1.7e9) + 5 * (table["c"] == "p")
    base, query = CaseBase(table), {"x": 13, "t": 1.7e9 + 1, "c": "p"}
    assert base.reuse(query, "y") == pytest.approx(42, abs=1e-4)
    assert base.reuse({**query, "y": -100}, "y") == base.reuse(query, "y")
    assert base.reuse(query, "y", adapt=False) < table["y"].max()
    frame = base.explain(query, "y").to_frame()
    assert frame["weight"] @ frame["target"] == pytest.approx(base.reuse(query, "y"), abs=1e-9)
    assert frame["y"].tolist() == table["y"][frame["id"]].tolist()


def test_reuse_barely_adapts_to_noise():
    r = np.random.default_rng(0)
    base = CaseBase(pd.DataFrame(r.normal(size=(200, 5)), columns=list("abcdy")))
    queries = [dict(zip("abcd", row, strict=True)) for row in r.normal(size=(60, 4))]
    adapted, plain = ([base.reuse(query, "y", adapt=adapt) for query in queries] for adapt in (True, False))
    assert np.std(adapted) < 1.3 * np.std(plain)


def test_reuse_by_rule_by_vote_and_past_unsolved_cases(flats):
    base = CaseBase(flats)
    by_area = base.reuse({"area": 100}, "rent", k=1, adapt=lambda q, case: case["rent"] * q["area"] / case["area"])
    assert by_area == pytest.approx(1100 * 100 / 90)
    assert base.reuse({"area": 50}, "district") == "south"
    assert base.reuse({"area": 90}, "district", k=1) == "None"
    assert base.reuse({"area": 85}, "lift") is True
    assert base.reuse({"area": 60}, "rent") == 800


def test_a_bound_that_is_met_needs_no_adaptation(flats):
    base = CaseBase(flats, similarities={"area": "at_least"})
    assert base.reuse({"area": 70}, "rent") == pytest.approx(1050)
    assert base.reuse({"area": 100}, "rent") == pytest.approx(1200)


def test_revise_retain_and_remove(flats):
    base = CaseBase(flats)
    before = scores(base, {"area": 55})
    assert base.retain({"area": "500", "district": "west", "built": "2001-01-01"}) == 5
    assert scores(base, {"area": 55}) == {**before, 5: 0}
    assert base.retrieve({"district": "west"}, 1)["id"].tolist() == [5]
    base.revise(5, {"rent": 4000, "area": 55.5, "built": None}).revise(0, {"lift": True})
    assert base.reuse({"area": 55.5}, "rent") == 4000
    assert base.remove([5, 1]).retain({"area": 1}) == 6
    assert base.ids_.tolist() == [0, 2, 3, 4, 6]
    assert base.to_frame()["lift"].tolist() == [True, False, True, True, None]
    assert not flats["lift"][0]


def test_a_case_base_can_start_empty():
    base = CaseBase(pd.DataFrame(columns=["size", "colour"]))
    assert base.retrieve({"size": 3}).empty
    for size, colour in [(1, "red"), (2, "blue"), (11, "red")]:
        base.retain({"size": size, "colour": colour})
    assert scores(base, {"size": 2, "colour": "red"}) == pytest.approx({0: 0.95, 1: 0.5, 2: 0.55})


def test_cases_retained_from_many_threads_all_arrive():
    base = CaseBase({"x": [0.0, 1.0]})
    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(lambda x: base.retain({"x": x}), range(40)))
    assert base.to_frame()["x"][ids].tolist() == list(range(40))


def test_the_table_is_copied(flats):
    columns = {"x": np.array([1.0, 2.0, 3.0])}
    base = CaseBase(pd.DataFrame(columns, copy=False))
    columns["x"][0] = 100
    shown = base.to_frame()
    shown.loc[1, "x"] = 100
    assert base.to_frame()["x"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda base: base.retrieve({"aera": 3}), "Did you mean 'area'"),
        (lambda base: base.retrieve({"area": "big"}), "'area' holds numbers; got 'big'"),
        (lambda base: base.retrieve({"area": np.inf}), "finite"),
        (lambda base: base.retrieve({"area": [1, 2]}), "one value for 'area'"),
        (lambda base: base.retrieve({"area": None}), "at least one attribute"),
        (lambda base: base.retrieve({"area": 3}, k=0), "k must be"),
        (lambda base: base.retrieve({"area": 3}, where={"area": (1, 2, 3)}), "low, high"),
        (lambda base: base.reuse({"area": 3}, "rent", where={"area": 0}), "No case that passes"),
        (lambda base: base.retain({"name": "a"}), "id 'a' exists"),
        (lambda base: base.retain({"area": 3}), "id column 'name'"),
        (lambda base: base.retain({"name": "z", "built": "soon"}), "'built' holds dates"),
        (lambda base: base.revise("a", {"area": 3, "rent": "dear"}), "'rent' holds numbers"),
        (lambda base: base.revise("a", {"name": "z"}), "id cannot be revised"),
        (lambda base: base.revise("z", {}), "No case has the id 'z'"),
        (lambda base: base.remove(["a", "z"]), "No case has the id 'z'"),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(flats, call, message):
    base = CaseBase(flats, id_column="name")
    before = base.to_frame()
    with pytest.raises(ValueError, match=message):
        call(base)
    pd.testing.assert_frame_equal(base.to_frame(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"area": -1}}, "weight of 'area'"),
        ({"weights": {"size": 1}}, "no column 'size'"),
        ({"similarities": {"area": "at least"}}, "Did you mean 'at_least'"),
        ({"similarities": {"area": ("linear", 0)}}, "scale of 'area'"),
        ({"similarities": {"district": "at_most"}}, "has no order"),
        ({"similarities": {"district": {("a", "b"): 2}}}, "from 0 to 1"),
        ({"similarities": {"district": TREE}}, "Give a taxonomy as"),
        ({"similarities": {"district": ("taxonomy", {"a": ["b"], "c": ["b"]})}}, "'b' stands twice"),
        ({"similarities": {"area": lambda asked, held: 7}}, r"at \(3, 40\) gives 7"),
        ({"id_column": "lift"}, "Rows 0 and 2, column 'lift' share"),
        ({"id_column": "floor"}, "Row 1, column 'floor' has no id"),
    ],
)
def test_bad_settings_are_named(flats, options, message):
    with pytest.raises(ValueError, match=message):
        CaseBase(flats, **options).retrieve({"area": 3})


@pytest.mark.parametrize("id_column", [None, "name"])
def test_files_and_pickles_keep_every_answer(flats, id_column, tmp_path):
    similarities = {"district": ("taxonomy", {"city": ["north", "south"]}), "lift": {(True, False): 0.5}}
    base = CaseBase(flats, id_column=id_column, similarities={**similarities, "area": ("at_most", 30)})
    base.remove(base.ids_[-1])
    save(base, tmp_path / "flats.nearkin")
    restored = load(tmp_path / "flats.nearkin")
    query = {"district": "north", "lift": True, "area": 45, "floor": 2, "built": "2000-01-02"}
    for other in (restored, pickle.loads(pickle.dumps(base))):
        pd.testing.assert_frame_equal(other.retrieve(query), base.retrieve(query))
        assert other.retain({"name": "z"}) == ("z" if id_column else 5)
    state = base._export()
    state["attributes"][1]["values"] = np.zeros(2)
    with pytest.raises(ValueError, match="differ in length"):
        restored._restore(state)


def test_a_function_cannot_be_saved(tmp_path):
    with pytest.raises(ValueError, match="callable"):
        save(CaseBase({"x": [1, 2]}, similarities={"x": min}), tmp_path / "cases.nearkin")
