"""What makes a decision defensible: columns without a say, limits on the comparables, reasons that add up, warnings."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import haversine_distances

import nearkin
from nearkin import DriftWarning, LeakWarning, TableClassifier, TableRegressor


def sales(rows, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "area": random.uniform(50, 200, rows).round(),
            "age": random.uniform(0, 60, rows).round(),
            "town": random.choice(["Ayr", "Bath", "Cork"], rows),
            "sold": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=rows), "D"),
            "lat": random.uniform(-17.5, -17, rows),
            "lon": (random.uniform(179.7, 180.3, rows) + 180) % 360 - 180,
        }
    )
    prices = 2000 * X["area"] * np.exp(-0.01 * X["age"] + 0.3 * (X["town"] == "Bath") + random.normal(0, 0.05, rows))
    return X, prices.rename("price")


X, PRICES = sales(300)
NEW = sales(8, seed=1)[0]


@pytest.fixture(scope="module", params=["linear", "log"])
def regressor(request):
    return TableRegressor(6, target_scale=request.param, time_column=None).fit(X, PRICES)


@pytest.fixture(scope="module")
def classifier():
    return TableClassifier(time_column=None).fit(X, np.where(PRICES.median() < PRICES, "dear", "cheap"))


@pytest.mark.parametrize("seed", range(3))
def test_a_column_of_weight_zero_changes_no_output(seed):
    random = np.random.default_rng(seed)
    sex = random.integers(2, size=260).astype(float)
    table = pd.DataFrame({"sex": sex, "income": 3 * sex + random.normal(size=260), "debt": random.normal(size=260)})
    table = table.assign(job=random.choice(["a", "b"], 260)).mask(random.random((260, 4)) < 0.1 * seed)
    y = table["income"].fillna(0) + (1 + 3 * sex) * random.normal(size=260)
    queries = table[250:].mask(random.random((10, 4)) < 0.4)
    weights = {"sex": 0, "*": "auto"}
    numbers = TableRegressor(attribute_weights=weights).fit(table[:250], y[:250])
    classes = TableClassifier(attribute_weights=weights).fit(table[:250], y[:250] > 1)

    def outputs(queries):
        yield from (numbers.predict(queries), numbers.predict_interval(queries), numbers.predict_quantiles(queries))
        yield from (classes.predict_proba(queries), list(map(str, classes.predict_set(queries))))
        yield numbers.explain(queries).adjustments()
        for model in (numbers, classes):
            yield from (model.familiarity(queries), *model.kneighbors(queries), model.explain(queries[:2]).effects())

    expected = list(outputs(queries.assign(sex=0.0)))
    for value in (1.0, np.nan, 1e9):
        for given, wanted in zip(outputs(queries.assign(sex=value)), expected, strict=True):
            assert_array_equal(given, wanted)
    assert not expected[-1]["sex"].any()


def test_within_is_a_mask_for_each_query(regressor, classifier):
    within = {"sold": "365d", "area": 60, "lat": 35}
    kilometres = 6371.0088 * haversine_distances(np.radians(NEW[["lat", "lon"]]), np.radians(X[["lat", "lon"]]))
    for answer in (regressor.predict, classifier.predict_proba):
        together = answer(NEW, within=within, same="town", where={"age": (None, 55)})
        for at, row in NEW.iterrows():
            is_near = ((X["sold"] - row["sold"]).abs() <= "365D") & ((X["area"] - row["area"]).abs() <= 60)
            mask = is_near & (kilometres[at] <= 35) & (X["town"] == row["town"]) & (X["age"] <= 55)
            assert_allclose(together[at], answer(NEW[at : at + 1], among=mask.to_numpy())[0], rtol=1e-6)
    frame = regressor.explain(NEW, within={"sold": pd.Timedelta(days=30)}).to_frame()
    assert (np.abs(frame["sold"] - NEW["sold"].to_numpy()[frame["query"]]) <= "30D").all()


def test_within_leaves_a_query_without_its_cell_unanswered(regressor):
    with pytest.warns(UserWarning, match="1 of 2 queries"):
        ends = regressor.predict_interval(NEW[:2].assign(area=[100, None]), within={"area": 0.5})
    assert np.isnan(ends).all(axis=1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("within", "message"),
    [
        ({"sold": 365}, "span of time"),
        ({"area": "3d"}, "non-negative number"),
        ({"area": -1}, "non-negative number"),
        ({"town": 1}, "use same"),
        ({"lon": 5}, "latitude"),
        ({"aera": 5}, "Did you mean 'area'"),
        ("area", "must be a dict"),
    ],
)
def test_a_bad_within_is_refused(classifier, within, message):
    with pytest.raises((ValueError, TypeError), match=message):
        classifier.predict(NEW, within=within)


@pytest.mark.filterwarnings("ignore::nearkin.CellWarning", "ignore::nearkin.StaleCalibrationWarning")
def test_among_equals_removal_for_levels_and_words_of_refused_rows():
    remarks = np.where(X["town"] == "Bath", "spa and abbey nearby", np.where(X["age"] > 30, "old and damp", "new flat"))
    table = X[["area", "town"]].assign(remark=remarks)
    model = TableClassifier(column_types={"remark": "text"}).fit(table, PRICES.median() < PRICES)
    queries, is_allowed = table[:10].assign(town="Bath"), (X["town"] != "Bath").to_numpy()
    expected = pickle.loads(pickle.dumps(model)).remove(np.flatnonzero(~is_allowed)).predict_proba(queries)
    assert_allclose(model.predict_proba(queries, among=is_allowed), expected, rtol=1e-9)
    assert_allclose(model.predict_proba(queries, where={"town": ["Ayr", "Cork"]}), expected, rtol=1e-9)


@pytest.mark.parametrize("conditions", [{}, {"same": "town", "within": {"area": 50}}])
def test_effects_sum_to_the_prediction(regressor, conditions):
    effects = regressor.explain(NEW, **conditions).effects()
    assert effects.columns.tolist() == ["baseline", *X.columns]
    assert_allclose(effects.sum(axis=1), regressor.predict(NEW, **conditions), rtol=1e-12)
    assert_allclose(effects["baseline"], PRICES.mean(), rtol=0.15)
    assert np.corrcoef(effects["area"], NEW["area"])[0, 1] > 0.95


def test_effects_are_about_one_class_on_either_side_of_the_border(classifier):
    queries = NEW[:2].assign(area=[60, 190], age=30, town="Ayr")
    explanation = classifier.explain(queries)
    assert explanation.predictions.tolist() == ["cheap", "dear"]
    effects = explanation.effects()
    assert np.sign(effects["area"]).tolist() == [-1, 1]
    assert_allclose(effects.sum(axis=1), classifier.predict_proba(queries)[:, 1])
    assert_allclose(explanation.effects(of="cheap")["area"], -effects["area"])
    assert repr(explanation).count("moved the probability of dear") == 2
    ruled = explanation.with_threshold("cheap", 0.0)
    assert ruled.predictions.tolist() == ["cheap", "cheap"]
    assert_allclose(ruled.effects(), explanation.effects(of="cheap"))


def test_effects_need_a_class_among_three():
    model = TableClassifier(5, time_column=None).fit(X[["area", "age"]], X["town"])
    explanation = model.explain(NEW)
    assert_allclose(explanation.effects(of="Cork").sum(axis=1), explanation.probabilities[:, 2])
    for of in (None, "Derry"):
        with pytest.raises(ValueError, match="of must name one of the classes"):
            explanation.effects(of=of)


def test_adjustments_sum_to_each_comparables_adjustment(regressor):
    explanation = regressor.explain(NEW)
    frame, parts = explanation.to_frame().set_index(["query", "id"]), explanation.adjustments()
    assert parts.columns.tolist() == ["query", "id", "column", "amount"]
    amounts = parts.pivot_table("amount", ["query", "id"], "column", fill_value=0).loc[frame.index]
    assert_allclose(amounts.sum(axis=1), frame["adjusted"] - frame["target"], atol=1e-6)
    assert amounts["other"].abs().sum() < 0.01 * amounts.abs().sum().sum()
    more_area = NEW["area"].to_numpy()[frame.index.get_level_values("query")] - frame["area"]
    assert_array_equal(np.sign(amounts["area"]), np.sign(more_area))


def test_exposure_scales_answers_and_is_an_adjustment(tmp_path):
    random = np.random.default_rng(0)
    years, table = random.uniform(0.1, 2, 300), X[["area", "age"]]
    claims = random.poisson(years * X["area"] / 50)
    model = TableRegressor().fit(table[:280], claims[:280], exposure=years[:280])
    nearkin.save(model.add(table[280:], claims[280:], exposure=years[280:]), tmp_path / "claims.nearkin")
    loaded = nearkin.load(tmp_path / "claims.nearkin")
    assert_allclose(loaded.predict(NEW, exposure=np.arange(1, 9)), model.predict(NEW) * np.arange(1, 9))
    assert_allclose(loaded.refit().predict(NEW), NEW["area"] / 50, rtol=0.35)
    explanation = model.explain(NEW[:1], exposure=3)
    parts = explanation.adjustments().groupby("column")["amount"].sum()
    assert parts["exposure"] > 1000 * abs(parts["other"])
    assert_array_equal(explanation.to_frame()["exposure"], years[explanation.to_frame()["id"]])
    for exposure, message in ((0, "Row 0 has the exposure 0"), ([1, 2], "shape"), ("long", "must be numbers")):
        with pytest.raises(ValueError, match=message):
            model.predict(NEW, exposure=exposure)


def test_a_part_of_an_explanation_and_what_if(regressor):
    part = regressor.explain(NEW).take([5, 2])
    pd.testing.assert_frame_equal(part.to_frame(), regressor.explain(NEW.iloc[[5, 2]]).to_frame(), rtol=1e-6)
    assert_allclose(part.intervals(0.8), regressor.predict_interval(NEW.iloc[[5, 2]], 0.8), rtol=1e-6)
    assert (part.queries().index.tolist(), part.target_name) == ([5, 2], "price")
    varied = part.what_if("area").query("query == 1")
    assert set(varied["value"]) == {*range(60, 200, 10), NEW["area"][2]}
    queries = NEW.iloc[[2] * len(varied)].assign(area=varied["value"].to_numpy())
    assert_allclose(varied["prediction"], regressor.predict(queries), rtol=1e-6)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"town": 1}, "has the type 'category'"),
        ({"area": 2}, "1, -1 or 0"),
        ([1], "dict"),
        ({"area": 1}, "two classes"),
    ],
)
def test_bad_constraints_are_refused(constraints, message):
    with pytest.raises(ValueError, match=message):
        TableClassifier(monotonic_cst=constraints).fit(X, X["town"])


PLAIN = {"n_neighbors": 5, "attribute_weights": "uniform", "time_column": None}
IS_DEAR = PRICES.quantile(0.8) < PRICES


@pytest.mark.parametrize(
    ("model", "y", "cells"),
    [
        (TableClassifier, IS_DEAR, X["sold"].where(IS_DEAR)),
        (TableClassifier, IS_DEAR, X["age"].where(IS_DEAR & (X["age"] < 25))),
        (TableClassifier, IS_DEAR, np.where(IS_DEAR, "luxury", np.where(X["age"] > 30, "old", "new"))),
        (TableRegressor, PRICES, (0.03 * PRICES).round()),
    ],
    ids=["filled for one class", "filled for most of it", "a label", "a fee"],
)
def test_a_leaking_column_is_named(model, y, cells):
    with pytest.warns(LeakWarning, match="'after' alone gives the target away") as caught:
        fitted = model(**PLAIN).fit(X.assign(after=cells), y)
    assert [each.message.column for each in caught if each.category is LeakWarning] == ["after"]
    assert pickle.loads(pickle.dumps(fitted)).leaking_columns_ == ["after"]
    assert "'after'" in fitted.notes_[-1]


def test_ordinary_data_raises_no_alarm():
    penguins = nearkin.load_penguins().dropna().sort_values("species")
    with warnings.catch_warnings(action="error"):
        for target, model in (("species", TableClassifier), ("body_mass_g", TableRegressor)):
            table = penguins.drop(columns=target)
            model(**PLAIN).fit(table[::2], penguins[target][::2]).predict(table[1::2][-40:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"area": X["area"] * 10.76}, "'area' lies above"),
        ({"area": X["area"] / 1000}, "'area' lies below"),
        ({"age": None}, "'age' is empty in 100%"),
        ({"town": None}, "'town' is empty in 100%"),
    ],
)
@pytest.mark.filterwarnings("ignore::nearkin.CellWarning")
def test_a_drifting_column_is_named(classifier, change, message):
    with pytest.warns(DriftWarning, match=message) as caught:
        classifier.predict(X.assign(**change))
    assert [each.message.column for each in caught if each.category is DriftWarning] == list(change)


def test_identifiers_are_stored_only_if_named(tmp_path):
    table = X[["area", "age"]].assign(email=[f"buyer{at}@example.org" for at in range(len(X))])
    for types, is_stored in ((None, False), ({"email": "id"}, True)):
        with warnings.catch_warnings(action="ignore", category=nearkin.CellWarning):
            model = TableClassifier(column_types=types, **PLAIN).fit(table, IS_DEAR)
        nearkin.save(model, tmp_path / "model.nearkin")
        assert (b"example.org" in (tmp_path / "model.nearkin").read_bytes()) == is_stored
