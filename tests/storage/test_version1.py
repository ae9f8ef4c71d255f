"""Files that the first release wrote. If one of these tests fails, mend the reader, never the file."""

import json

import numpy as np
import pytest

import nearkin
from nearkin.storage.models import CLASS_NAMES
from tests.storage.samples import VERSION_1, answers

NAMES = sorted(path.stem for path in VERSION_1.glob("*.nearkin"))


def test_there_is_a_file_of_each_kind():
    assert set(NAMES) >= CLASS_NAMES | {"Pipeline"}


@pytest.mark.parametrize("name", NAMES)
def test_an_old_file_gives_its_recorded_answers(name):
    given = answers(name, nearkin.load(VERSION_1 / f"{name}.nearkin"))
    for question, expected in json.loads((VERSION_1 / f"{name}.json").read_text()).items():
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(given[question], expected, rtol=1e-7, atol=1e-9, err_msg=question)
        else:
            assert given[question] == expected, question
