"""Files that the first release wrote. If one of these tests fails, mend the reader, never the file."""

import json
import pickle
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import pytest

import nearkin
from nearkin.storage.old_names import GONE
from tests.storage import pickles
from tests.storage.samples import VERSION_1, answers

NAMES = sorted(path.stem for path in VERSION_1.glob("*.nearkin"))
PICKLED = sorted(path.stem for path in pickles.RELEASE_1.glob("*.pickle"))


def assert_as_recorded(given, record):
    for question, expected in json.loads(record.read_text()).items():
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(given[question], expected, rtol=1e-7, atol=1e-9, err_msg=question)
        else:
            assert given[question] == expected, question


def test_no_fixture_is_lost():
    assert (len(NAMES), len(PICKLED)) == (24, 34)


@pytest.mark.parametrize("name", NAMES)
def test_an_old_file_gives_its_recorded_answers(name):
    assert_as_recorded(answers(name, nearkin.load(VERSION_1 / f"{name}.nearkin")), VERSION_1 / f"{name}.json")


@pytest.mark.parametrize("name", PICKLED)
def test_an_old_pickle_gives_its_recorded_answers_and_can_be_pickled_again(name):
    model = pickle.loads((pickles.RELEASE_1 / f"{name}.pickle").read_bytes())
    again = pickle.dumps(model)
    assert b"old_names" not in again
    for each in (model, pickle.loads(again)):
        assert_as_recorded(pickles.answers(name, each), pickles.RELEASE_1 / f"{name}.json")


def test_an_old_pickle_has_the_parameters_of_today():
    for name in ("TableClassifier", "KNeighborsClassifier-unfitted"):
        model = pickle.loads((pickles.RELEASE_1 / f"{name}.pickle").read_bytes())
        assert model.get_params().keys() == type(model)().get_params().keys()


def test_no_module_of_today_is_hidden_by_an_old_name():
    root = Path(nearkin.__file__).parent
    assert not [
        name for folder in GONE for name in GONE[folder].split() if PathFinder.find_spec(name, [f"{root}/{folder}"])
    ]
