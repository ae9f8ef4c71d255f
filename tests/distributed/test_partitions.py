import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nearkin import ShepardClassifier, ShepardRegressor
from nearkin.distributed import Sharded, predict_partitions

random = np.random.default_rng(0)
X, Y, QUERIES = random.normal(size=(50, 3)), random.normal(size=(50, 2)), random.normal(size=(40, 3))
CHUNKED = da.from_array(QUERIES, chunks=((0, 7, 0, 33), (2, 1)))


@pytest.mark.parametrize("y", [Y, Y[:, 0]])
def test_arrays(client, y):
    model = make_pipeline(StandardScaler(), ShepardRegressor()).fit(X, y)
    result = predict_partitions(model, CHUNKED)
    assert result.shape == (40, *y.shape[1:])
    assert_array_equal(client.compute(result).result(), model.predict(QUERIES))
    unknown = predict_partitions(model, CHUNKED[CHUNKED[:, 0] > 0])
    assert_array_equal(unknown.compute(), model.predict(QUERIES[QUERIES[:, 0] > 0]))


def test_frames_keep_their_index(client):
    model = ShepardClassifier().fit(pd.DataFrame(X, columns=list("abc")), np.where(Y[:, 0] > 0, "up", "down"))
    table = pd.DataFrame(QUERIES, index=np.arange(40) * 3, columns=list("abc")).assign(a=np.linspace(-2, 2, 40))
    frame = dd.from_pandas(table, npartitions=5)
    frame, table = frame[frame.a > 0], table[table.a > 0]
    result = client.compute(frame.assign(guess=predict_partitions(model, frame))).result()
    assert result.guess.to_dict() == dict(zip(table.index, model.predict(table), strict=True))
    chances = client.compute(predict_partitions(model, frame, "predict_proba")).result()
    assert_allclose(chances[["down", "up"]], model.predict_proba(table))


def test_later_changes_do_not_reach_a_lazy_result():
    model = ShepardRegressor().fit(X, Y)
    expected, result = model.predict(QUERIES), predict_partitions(model, CHUNKED)
    model.remove(range(30))
    assert_array_equal(result.compute(), expected)


def test_mistakes_show_at_once():
    model = ShepardRegressor().fit(X, Y)
    for arguments, message in [
        ((model, CHUNKED[:, :2]), "2 features"),
        ((model, QUERIES), "must be a Dask array"),
        ((model, CHUNKED, "predict_proba"), "no method"),
        ((model, CHUNKED, "explain"), "one array"),
        ((Sharded(model), CHUNKED), "its own predict"),
    ]:
        with pytest.raises(ValueError, match=message):
            predict_partitions(*arguments)
    with pytest.raises(NotFittedError):
        predict_partitions(ShepardRegressor(), CHUNKED)
