import copy
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearkin
from nearkin import StaleCalibrationWarning, TableClassifier, TableRegressor
from tests.data.mixed import mixed_table

X, NUMBERS, LABELS = mixed_table(120, text=True)
NEW, NEW_NUMBERS, NEW_LABELS = mixed_table(12, seed=1, text=True)
SECRET = X[:1].assign(
    ticket="SECRET-ID", colour="secretcolour", shop="secretshop", remark="secretword parcel", size=1.23456789
)


@pytest.fixture(scope="module")
def fitted():
    table = pd.concat([X, SECRET])
    classifier = TableClassifier(id_column="ticket").fit(table, [*LABELS, "secretclass"])
    return classifier, TableRegressor(id_column="ticket", local_model="linear").fit(table, [*NUMBERS, 9.87654321])


@pytest.fixture
def models(fitted):
    return copy.deepcopy(fitted)


def answers(model, queries=NEW):
    with warnings.catch_warnings(action="ignore", category=StaleCalibrationWarning):
        estimates = model.predict_proba(queries) if hasattr(model, "classes_") else model.predict_interval(queries)
        return np.column_stack([estimates, model.familiarity(queries)])


def reloaded(model, folder):
    nearkin.save(model, folder / "model.nearkin")
    return nearkin.load(folder / "model.nearkin")


def test_changes_equal_a_fresh_store_of_the_same_rows(models, tmp_path):
    strange = NEW.assign(colour=[f"hue{at}" for at in range(12)], shop="new shop", remark="wholly novel words")
    for model, y in zip(models, (NEW_LABELS, NEW_NUMBERS), strict=True):
        for row in range(6):
            model.add(strange[row : row + 1], y[row : row + 1]).remove([f"T0-{row}"])
        assert model.ids_.tolist() == [*X["ticket"][6:], "SECRET-ID", *NEW["ticket"][:6]]
        assert_allclose(answers(reloaded(model, tmp_path), strange), answers(model, strange), rtol=1e-12)


def test_adding_then_removing_restores_the_answers(models):
    for model, y in zip(models, (NEW_LABELS, NEW_NUMBERS), strict=True):
        before = answers(model)
        assert not np.allclose(answers(model.add(NEW.assign(colour="mauve"), y)), before)
        assert_allclose(answers(model.remove(NEW["ticket"])), before, rtol=1e-12)


def test_removing_then_adding_restores_the_predictions(models):
    model = models[1]
    before = model.predict(SECRET.assign(size=0.0))
    assert_allclose(model.remove(["SECRET-ID"]).add(SECRET, [9.87654321]).predict(SECRET.assign(size=0.0)), before)


@pytest.mark.parametrize("levels", [3, 50])
def test_new_classes_and_levels_are_learned(levels):
    codes = np.arange(200) % levels
    model = TableClassifier(3).fit({"kind": [f"k{code}" for code in codes]}, np.where(codes % 2, "odd", "even"))
    with pytest.warns(StaleCalibrationWarning, match="a class is new"):
        model.add({"kind": ["p", "q"] * 4}, ["pea", "queue"] * 4)
    assert model.classes_.tolist() == ["even", "odd", "pea", "queue"]
    assert model.predict({"kind": ["p", "q", "k1"]}).tolist() == ["pea", "queue", "odd"]
    assert model.ids_[-1] == 207


def test_removed_rows_are_gone_from_the_file(models, tmp_path):
    traces = [text.encode(code) for text in ("secret", "SECRET") for code in ("utf-8", "utf-32-le")]
    traces += [np.float64(value).tobytes() for value in (1.23456789, 9.87654321)]
    for model in models:
        reloaded(model, tmp_path)
        assert any(trace in (tmp_path / "model.nearkin").read_bytes() for trace in traces)
        loaded = reloaded(model.remove(["SECRET-ID"]), tmp_path)
        assert not any(trace in (tmp_path / "model.nearkin").read_bytes() for trace in traces)
        assert len(model._export()["record"]["rows"]) == len(X)
        assert_allclose(answers(loaded, SECRET), answers(model, SECRET), rtol=1e-12)
        assert (loaded.column_types_, loaded.notes_) == (model.column_types_, model.notes_)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.add(NEW.assign(colour="mauve", ticket=X["ticket"][:12]), NEW_NUMBERS), "already stored"),
        (lambda model: model.add(NEW.assign(colour="mauve", lat=99), NEW_NUMBERS), "column 'lat'"),
        (lambda model: model.add(NEW, NEW_NUMBERS * np.nan), "NaN at row 0"),
        (lambda model: model.add(NEW.drop(columns="ticket"), NEW_NUMBERS), "no column 'ticket'"),
        (lambda model: model.remove(["T0-1", "nobody"]), "'nobody'"),
        (lambda model: model.fit(NEW.drop(columns="size"), NEW_NUMBERS[:3]), "inconsistent"),
    ],
)
def test_a_rejected_call_changes_nothing(models, change, message):
    model = models[1]
    ids, before = model.ids_, answers(model)
    with pytest.raises(ValueError, match=message):
        change(model)
    assert_array_equal(model.ids_, ids)
    assert_array_equal(answers(model), before)


def test_a_window_goes_stale_and_is_refitted(tmp_path):
    table, y, _ = mixed_table(200)
    model = TableRegressor(max_instances=60).partial_fit(table[:70], y[:70]).partial_fit(table[70:75], y[70:75])
    assert model.ids_.tolist() == list(range(15, 75))
    assert not model.calibration_stale_
    with pytest.warns(StaleCalibrationWarning):
        model.partial_fit(table[75:], y[75:])
    with pytest.warns(StaleCalibrationWarning, match="260 rows have been added or removed"):
        assert np.isfinite(reloaded(model, tmp_path).predict_interval(NEW)).all()
    assert not model.refit().calibration_stale_
    assert model.ids_.tolist() == list(range(140, 200))
    assert_allclose(answers(model), answers(TableRegressor().fit(table[140:], y[140:])))


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.update(targets=state["targets"] + 9),
        lambda state: state["cells"].update(size=np.zeros(3)),
        lambda state: state["record"].update(rows=state["record"]["rows"] + 999),
        lambda state: state["predictor"]["encoding"].update(multipliers=np.ones(2)),
        lambda state: state["predictor"]["encoding"]["codings"][-1]["terms"].update(capacity=1),
        lambda state: state["predictor"].update(k=-1),
        lambda state: state["further_columns"].pop("folds"),
    ],
)
def test_damaged_state_is_refused(fitted, damage):
    state = copy.deepcopy(fitted[0]._export())
    damage(state)
    with pytest.raises(ValueError):
        TableClassifier()._restore(state)
