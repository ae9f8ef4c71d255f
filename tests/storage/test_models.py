import inspect
import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nearkin
from nearkin.storage.pickling import HasState
from tests.storage.samples import LABELS, MAKERS, QUERIES, VALUES, X, answers, birds


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nearkin"


def test_every_public_model_can_be_saved_and_has_a_sample():
    public = {name: getattr(nearkin, name) for name in nearkin.__all__}
    models = {name for name, each in public.items() if inspect.isclass(each) and hasattr(each, "fit")}
    models = {name for name in models if public[name].__module__.startswith("nearkin")} | {"CaseBase"}
    assert all(issubclass(public[name], HasState) for name in models)
    assert set(MAKERS) >= models


@pytest.mark.parametrize("name", MAKERS)
def test_a_loaded_model_answers_exactly_as_the_saved_one(path, name):
    model = MAKERS[name]()
    nearkin.save(model, path)
    first, loaded = path.read_bytes(), nearkin.load(path)
    np.testing.assert_equal(answers(name, loaded), answers(name, model))
    assert type(loaded) is type(model)
    nearkin.save(loaded, path)
    assert len(path.read_bytes()) == len(first)
    pickled = pickle.dumps(model, protocol=3)
    np.testing.assert_equal(answers(name, pickle.loads(pickled)), answers(name, model))
    classes = [text.split() for code, text, _ in pickletools.genops(pickled) if code.name == "GLOBAL"]
    assert {kind for module, kind in classes if module.startswith("nearkin")} <= set(nearkin.__all__)


@pytest.mark.parametrize("kind", [nearkin.KNeighborsRegressor, nearkin.TableRegressor])
@pytest.mark.parametrize("algorithm", ["brute", "kd_tree"])
def test_the_choice_of_index_lasts_through_changes_and_files(path, kind, algorithm):
    nearkin.save(kind(algorithm=algorithm).fit(X[:-1], VALUES[:-1]).add(X[-1:], VALUES[-1:]), path)
    store = nearkin.load(path).add(X[:1], VALUES[:1])._store
    names = [type(segment.built()[0]).__name__ for segment in store.segments]
    assert names == [{"brute": "Scan", "kd_tree": "TreeIndex"}[algorithm]] * 2


def test_a_model_that_was_fitted_in_place_owns_its_rows_once_loaded(path):
    nearkin.save(nearkin.NearestNeighbors(algorithm="in_place").fit(X), path)
    assert nearkin.load(path).add(QUERIES).kneighbors(QUERIES, 1)[1].ravel().tolist() == list(range(40, 46))


def test_a_loaded_model_goes_on_counting_ids_and_checking_names(path):
    table = pd.DataFrame(X, columns=["a", "b"])
    nearkin.save(nearkin.KNeighborsRegressor().fit(table, VALUES).remove([39]), path)
    model = nearkin.load(path).add(table[:1], VALUES[:1])
    assert model.ids_[-2:].tolist() == [38, 40]
    with pytest.raises(ValueError, match="feature names"):
        model.predict(table.rename(columns={"a": "c"}))


@pytest.mark.parametrize("name", ["KNeighborsClassifier", "LoessClassifier", "ShepardClassifier"])
def test_a_removed_row_is_not_in_the_file(path, name):
    secret = np.array([[0.123456789, 0.987654321]])
    model = getattr(nearkin, name)().fit(X, LABELS).add(secret, ["secret class"], ids=["secret id"])
    traces = [secret.tobytes(), b"secret", "secret".encode("utf-32-le")]
    nearkin.save(model, path)
    assert sum(trace in path.read_bytes() for trace in traces) >= 2
    nearkin.save(model.remove(["secret id"]), path)
    assert not any(trace in path.read_bytes() for trace in traces)


@pytest.mark.parametrize("name", ["TableClassifier", "CaseBase"])
def test_the_words_of_a_removed_row_are_not_in_the_file(path, name):
    table = birds()
    table.loc[5, ["species", "island", "remark"]] = "secretspecies", "secretisland", "a secretword secretword here"
    table.loc[5, "bill_length_mm"] = 41.23456789
    if name == "CaseBase":
        model = nearkin.CaseBase(table)
    else:
        model = nearkin.TableClassifier().fit(table.drop(columns="species"), table["species"])
    nearkin.save(model.remove([5]), path)
    traces = [b"secret", "secret".encode("utf-32-le"), np.float64(41.23456789).tobytes(), b"41.23456789"]
    assert not any(trace in path.read_bytes() for trace in traces)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: nearkin.KNeighborsRegressor(weights=np.exp).fit(X, VALUES),
            "KNeighborsRegressor's weights is a callable",
        ),
        (lambda: nearkin.NearestNeighbors(metric=lambda a, b: 0.0).fit(X), "metric is a callable"),
        (lambda: nearkin.LeastSquaresRegressor(basis=[np.sin]).fit(X, VALUES), "basis is a callable"),
        (lambda: nearkin.CaseBase(birds(), similarities={"year": lambda a, b: 1.0}), "similarity.* is a callable"),
        (lambda: make_pipeline(StandardScaler(), nearkin.ShepardRegressor()).fit(X, VALUES), "is a StandardScaler"),
        (lambda: StandardScaler().fit(X), "Only nearkin's own"),
        (lambda: type("ShepardRegressor", (nearkin.ShepardRegressor,), {})().fit(X, VALUES), "Only nearkin's own"),
    ],
)
def test_a_model_that_cannot_be_saved_says_why_and_leaves_the_old_file(path, make, message):
    nearkin.save(nearkin.KNeighborsRegressor().fit(X, VALUES), path)
    with pytest.raises(ValueError, match=message):
        nearkin.save(make(), path)
    assert nearkin.load(path).predict(QUERIES).shape == (6,)


def test_an_unfitted_model_is_refused(path):
    with pytest.raises(NotFittedError):
        nearkin.save(nearkin.LoessRegressor(), path)
