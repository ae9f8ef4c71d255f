import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline

import nearkin
from nearkin import LoessRegressor, RBFNetworkClassifier, TableEncoder, TableRegressor
from tests.data.mixed import mixed_table

X, NUMBERS, LABELS = mixed_table(200, text=True)
NEW, NEW_NUMBERS, NEW_LABELS = mixed_table(100, seed=1, text=True)


def test_other_models_take_raw_tables():
    loess = make_pipeline(TableEncoder(n_components=5), LoessRegressor(degree=1, normalize=False))
    assert loess.fit(X, NUMBERS).score(NEW, NEW_NUMBERS) > 0.8
    assert (
        make_pipeline(TableEncoder(), RBFNetworkClassifier(random_state=0)).fit(X, LABELS).score(NEW, NEW_LABELS) > 0.7
    )


@pytest.mark.parametrize(("X", "weights"), [(X.drop(columns="remark"), "auto"), (X, {"remark": 2})])
def test_distances_are_those_of_the_table_models(X, weights):
    points = TableEncoder(attribute_weights=weights, sparse_output=True).fit_transform(X, NUMBERS)
    settings = {"local_model": "mean", "target_scale": "linear", "time_column": None}
    model = TableRegressor(attribute_weights=weights, **settings).fit(X, NUMBERS)
    frame = model.explain(X[:5]).to_frame()
    assert sparse.issparse(points)
    assert_allclose(frame.distance, pairwise_distances(points[:5], points)[frame["query"], frame["id"]], atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"n_components": 3}, {"sparse_output": True}], ids=str)
def test_names_and_files(settings, tmp_path):
    encoder = TableEncoder(**settings).fit(X)
    points = sparse.csr_array(encoder.transform(X)).toarray()
    assert len(set(encoder.get_feature_names_out())) == points.shape[1]
    constant = set(encoder.get_feature_names_out()[points.std(axis=0) == 0])
    assert constant == ({"remark=(unknown words)", "remark=(empty)"} if encoder.sparse_output else set())
    nearkin.save(encoder, tmp_path / "encoder.nearkin")
    assert_array_equal(sparse.csr_array(nearkin.load(tmp_path / "encoder.nearkin").transform(X)).toarray(), points)


def test_december_meets_january_and_the_date_line_is_no_edge():
    days = np.arange("2015-01-01", "2021-01-01", dtype="datetime64[D]")
    encoder = TableEncoder().fit({"day": days}).set_output(transform="pandas")
    seasons = encoder.transform({"day": ["2016-12-31", "2019-01-01", "2016-07-01"]}).filter(like="season")
    assert pairwise_distances(seasons)[0, 1] < pairwise_distances(seasons)[0, 2] / 50
    places = TableEncoder().fit_transform({"lat": [0.0, 0.0, 0.0, 1.0], "lon": [179.5, -179.5, 178.5, 179.5]})
    assert_allclose(pairwise_distances(places)[0, 1:], pairwise_distances(places)[0, 1])


def test_wild_cells_do_not_set_the_scale_and_order_is_kept():
    values = np.sort(np.append(np.random.default_rng(0).normal(size=500), [1e6, 1e9]))
    encoded = TableEncoder().fit_transform(values[:, None])[:, 0]
    assert encoded[:500].std() == pytest.approx(1, abs=0.1)
    assert (np.diff(encoded) > 0).all()
    assert encoded.max() < 30


def test_a_missing_number_is_filled_in_from_its_companions():
    a = np.random.default_rng(0).normal(size=300)
    filled, given = TableEncoder().fit({"a": a, "b": 5 * a}).transform({"a": [1.0, 1.0], "b": [None, 5.0]})
    assert_allclose(filled, given, atol=0.05)
