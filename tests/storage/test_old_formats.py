"""Files and pickles that earlier releases wrote. If one of these tests fails, mend the reader, never the file."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import nearkin
from tests.storage import pickles, samples

HERE = Path(__file__).parent
FILES = sorted(HERE.glob("version*/*.nearkin"))
PICKLES = sorted(HERE.glob("pickles*/*.pickle"))


def short_name(path):
    return f"{path.parent.name}/{path.stem}"


def expected_answers(path):
    """The recorded answers, except for those that a later release has replaced or corrected."""
    recorded = json.loads(path.with_suffix(".json").read_text())
    if path.stem == "TableRegressor":
        # Its local planes are gone, so it must answer as a fresh fit to the same rows does.
        return samples.answers(path.stem, samples.MAKERS[path.stem]()) | {"ids": recorded["ids"]}
    if path.stem == "TableOutlierDetector":
        # Its score was replaced, so it too must answer as a fresh fit does.
        return samples.answers(path.stem, samples.MAKERS[path.stem]())
    return recorded


def assert_as_recorded(given, path):
    for question, expected in expected_answers(path).items():
        if (path.stem, question) == ("TableRegressor-sales", "predict_interval"):
            # Intervals now follow a model of the errors' size. Their ends move by less than half the old width.
            assert (np.abs(np.subtract(given[question], expected)) < np.diff(expected) / 2).all()
            continue
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(given[question], expected, rtol=1e-7, atol=1e-9, err_msg=question)
        else:
            assert given[question] == expected, question


def test_no_fixture_is_lost():
    assert len(FILES) >= 60
    assert len(PICKLES) >= 84


@pytest.mark.parametrize("path", FILES, ids=short_name)
def test_an_old_file_gives_its_recorded_answers(path):
    assert_as_recorded(samples.answers(path.stem, nearkin.load(path)), path)


@pytest.mark.parametrize("path", PICKLES, ids=short_name)
def test_an_old_pickle_gives_its_recorded_answers_and_can_be_pickled_again(path):
    model = pickle.loads(path.read_bytes())
    again = pickle.dumps(model)
    assert b"old_names" not in again
    for each in (model, pickle.loads(again)):
        assert_as_recorded(pickles.answers(path.stem, each), path)


@pytest.mark.parametrize("name", ["TableClassifier", "KNeighborsClassifier-unfitted"])
def test_an_old_pickle_has_the_parameters_of_today(name):
    model = pickle.loads((HERE / "pickles1" / f"{name}.pickle").read_bytes())
    assert model.get_params().keys() == type(model)().get_params().keys()
