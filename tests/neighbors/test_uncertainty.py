import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

from nearkin import KNeighborsClassifier, KNeighborsRegressor, TableClassifier, TableRegressor

r = np.random.default_rng(0)
X = r.uniform(-2, 2, size=(20_000, 2))
NUMBERS = np.sin(2 * X[:, 1]) + r.normal(size=len(X)) * np.where(X[:, 0] > 0, 1.0, 0.1)
CHANCES = special.softmax(3 * np.column_stack([X[:, 0], X[:, 1], -X[:, 0]]), axis=1)
LABELS = np.array(["a", "b", "c"])[(r.random((len(X), 1)) > CHANCES.cumsum(axis=1)).sum(axis=1)]
# With this many rows, chance moves a coverage by well under a point.
TRAIN, TEST = slice(10_000), slice(10_000, None)


@pytest.mark.parametrize(
    "model", [KNeighborsRegressor(1), KNeighborsRegressor(10), TableRegressor(local_model="mean")], ids=repr
)
def test_intervals_cover_and_adapt(model):
    model.fit(X[TRAIN], NUMBERS[TRAIN])
    for level in (0.8, 0.9, 0.95):
        low, high = model.predict_interval(X[TEST], level).T
        assert np.mean((low <= NUMBERS[TEST]) & (NUMBERS[TEST] <= high)) == pytest.approx(level, abs=0.02)
    predictions = model.predict(X[TEST])
    assert ((low < predictions) & (predictions < high)).all()
    if isinstance(model, KNeighborsRegressor):  # A table model's intervals follow the skew of its errors.
        assert_allclose((low + high) / 2, predictions, atol=1e-9)
    assert (high - low)[X[TEST, 0] > 0.5].mean() > 2 * (high - low)[X[TEST, 0] < -0.5].mean()


@pytest.mark.parametrize("model", [KNeighborsClassifier(1), KNeighborsClassifier(5), TableClassifier()], ids=repr)
def test_sets_cover_even_where_votes_tie(model):
    model.fit(X[TRAIN], LABELS[TRAIN])
    for level in (0.7, 0.9, 0.98):
        sets = model.predict_set(X[TEST], level)
        assert np.mean([label in each for label, each in zip(LABELS[TEST], sets, strict=True)]) == pytest.approx(
            level, abs=0.02
        )
    assert_array_equal([each[0] for each in model.predict_set(X[TEST], 0.5, allow_empty=False)], model.predict(X[TEST]))
    if isinstance(model, TableClassifier):
        assert np.abs(model.predict_proba(X[TEST]) - CHANCES[TEST]).mean() < 0.025


def test_learning_weights_on_noise_does_not_breed_confidence():
    noise, coins = r.normal(size=(1100, 40)), r.integers(2, size=1100)
    model = TableClassifier().fit(noise[:100], coins[:100])
    assert model.predict_proba(noise[100:]).max(axis=1).mean() < 0.65
    assert np.mean([coin in each for coin, each in zip(coins[100:], model.predict_set(noise[100:]), strict=True)]) > 0.8


def test_too_few_rows_promise_nothing():
    assert np.isinf(KNeighborsRegressor(2).fit(X[:8], NUMBERS[:8]).predict_interval(X[8:9])).all()
    assert np.isfinite(KNeighborsRegressor(2).fit(X[:9], NUMBERS[:9]).predict_interval(X[9:10])).all()
    assert set(KNeighborsClassifier(1).fit(X[:8], LABELS[:8]).predict_set(X[8:9])[0]) == set(LABELS[:8])
    with pytest.raises(ValueError, match="between 0 and 1"):
        KNeighborsRegressor(2).fit(X[:9], NUMBERS[:9]).predict_interval(X[:1], level=90)


def test_several_outputs():
    both = KNeighborsRegressor().fit(X[:99], np.column_stack([NUMBERS[:99], X[:99, 0]])).predict_interval(X[99:120])
    assert_allclose(both[:, 0], KNeighborsRegressor().fit(X[:99], NUMBERS[:99]).predict_interval(X[99:120]))
    sets = KNeighborsClassifier().fit(X[:99], np.column_stack([LABELS[1:100], LABELS[:99]])).predict_set(X[99:120])
    assert sets[1] == KNeighborsClassifier().fit(X[:99], LABELS[:99]).predict_set(X[99:120])


def test_plain_models_recalibrate_after_a_change():
    model = KNeighborsRegressor().fit(X[:200], NUMBERS[:200])
    model.predict_interval(X[:1])
    model.add(X[200:205], NUMBERS[200:205]).remove(range(3))
    fresh = KNeighborsRegressor().fit(X[3:205], NUMBERS[3:205])
    assert_array_equal(model.predict_interval(X[300:320]), fresh.predict_interval(X[300:320]))


def test_familiarity_is_uniform_on_like_rows_and_zero_without_evidence():
    familiarity = KNeighborsRegressor().fit(X[TRAIN], NUMBERS[TRAIN]).familiarity(X[TEST])
    assert_allclose(np.quantile(familiarity, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.04)
    assert KNeighborsClassifier().fit(X[:20], LABELS[:20]).familiarity([[100 * X.std(), 0]]) < 0.01
    gappy = KNeighborsRegressor(metric="nan_euclidean").fit(X[:20], NUMBERS[:20])
    assert gappy.familiarity([[np.nan, np.nan]]) == 0
    documents = sparse.csr_array(np.eye(22)[:20])
    unknown = sparse.csr_array([np.zeros(22), np.eye(22)[21]])
    assert_array_equal(KNeighborsClassifier(metric="cosine").fit(documents, LABELS[:20]).familiarity(unknown), 0)
