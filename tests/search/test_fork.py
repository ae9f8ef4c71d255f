"""A child that is forked while another thread holds one of our locks."""

import os
import signal
import threading

import numpy as np
import pytest

from nearkin import CaseBase, KNeighborsClassifier
from nearkin.cases import case_base
from nearkin.store.labels import Labels

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
X = np.random.default_rng(0).normal(size=(300, 3))
LOCKS = {
    "changes": lambda model: model._store.change_lock,
    "segment": lambda model: model._store.segments[0]._lock,
    "choice of index": lambda model: model._store.segments[0].built()[0]._lock,
    "cached property": lambda model: getattr(Labels.classes, "lock", threading.Lock()),
    "cases": lambda model: case_base._changing,
}


@pytest.mark.parametrize("which", LOCKS)
def test_the_child_answers(which):
    def work():
        CaseBase({"size": [1, 2]}).retain({"size": 3})
        return model.add(X[:1], [1], ids=[999]).remove([999]).predict(X).tolist()

    model, is_held, may_go = KNeighborsClassifier(1).fit(X, np.arange(300) % 2), threading.Event(), threading.Event()
    expected = work()

    def hold():
        with LOCKS[which](model):
            is_held.set()
            may_go.wait()

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(300)
            os._exit(0 if work() == expected else 1)
        finally:
            os._exit(2)
    may_go.set()
    holder.join()
    assert os.waitpid(child, 0)[1] == 0
