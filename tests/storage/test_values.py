import datetime
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from nearkin.storage.values import Decoder, Encoder


def round_trip(value):
    encoder = Encoder(lambda *_: None)
    text = json.dumps(encoder.encode(value, "value"), allow_nan=False)
    return Decoder(encoder.arrays, lambda *_: None).decode(json.loads(text))


SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.dates(), st.timedeltas(), st.decimals()
)
KEYS = st.one_of(st.integers(), st.sampled_from(["array", "model", "dict"]), st.tuples(st.text(), st.text()))


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner)))
def test_plain_values_come_back_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.array([[1, None], ["é\0", datetime.datetime(2024, 1, 31, tzinfo=datetime.UTC)]], dtype=object),
        np.array(["2024-01-31"], dtype="datetime64[ns]"),
        np.array(["ab", ""]),
        np.ma.MaskedArray([1, 2], [True, False]),
        np.datetime64("2024-01-31"),
    ],
)
def test_arrays_come_back_with_their_types(array):
    assert repr(round_trip(array)) == repr(array)


def test_a_random_state_goes_on_where_it_was():
    generator = np.random.RandomState(3)
    generator.normal()
    assert round_trip(generator).normal() == generator.normal()


def test_a_sparse_matrix_is_checked():
    matrix = sparse.csr_array(np.eye(3))
    assert (round_trip(matrix) != matrix).nnz == 0
    matrix.indices[0] = 7
    with pytest.raises(ValueError, match="indices"):
        round_trip(matrix)
