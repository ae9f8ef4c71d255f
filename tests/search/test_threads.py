"""nearkin as one tenant of a process among others."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin import KNeighborsRegressor
from nearkin.search.scan import Scan
from nearkin.search.threads import blocks, run, thread_count

r = np.random.default_rng(0)
X, y, Q = r.normal(size=(20_000, 7)), r.normal(size=20_000), r.normal(size=(4000, 7))


def test_one_model_serves_eight_threads():
    model = KNeighborsRegressor().fit(X, y)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(model.predict, [Q] * 8))
    assert_array_equal(answers, [KNeighborsRegressor(n_jobs=1).fit(X, y).predict(Q)] * 8)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_threads_of_its_own():
    model = KNeighborsRegressor(n_jobs=2).fit(X, y)
    expected = model.predict(Q)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_array_equal(model.predict(Q), expected))
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_joblib_workers_share_the_cores():
    cores = thread_count(None)

    def work(model):
        return model.predict(Q), 1 + sum(each.name.startswith("nearkin") for each in threading.enumerate())

    model = KNeighborsRegressor().fit(X, y)
    for answers, threads in joblib.Parallel(2)(joblib.delayed(work)(model) for _ in range(2)):
        assert_array_equal(answers, model.predict(Q))
        assert threads <= max(1, cores // 2)


def test_nested_calls_use_no_more_threads_than_asked():
    seen = set()

    def inner(_):
        seen.add(threading.get_ident())
        with lock:
            active.append(active[-1] + 1)
        time.sleep(0.002)
        with lock:
            active.append(active[-1] - 1)

    lock, active = threading.Lock(), [0]
    run(lambda _: run(inner, range(6), 3), range(6), 3)
    assert len(seen) > 1
    assert max(active) <= 3


def test_omp_num_threads_caps_the_default_only(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [thread_count(each) for each in (None, -1, -2, 3)] == [1, 1, 1, 3]


def test_ctrl_c_starts_no_further_task(monkeypatch):
    started, search_block = [], Scan.search_block

    def interrupting(self, *arguments):
        started.append(1)
        if len(started) == 1:
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.02)
        return search_block(self, *arguments)

    model = KNeighborsRegressor(algorithm="brute", n_jobs=2).fit(X[:3000], y[:3000])
    monkeypatch.setattr(Scan, "search_block", interrupting)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts by ignoring it.
    with pytest.raises(KeyboardInterrupt):
        model.predict(np.tile(Q, (25, 1)))
    signal.signal(signal.SIGINT, handler)
    monkeypatch.undo()
    assert len(started) < 10
    assert len(model.predict(Q)) == len(Q)


def test_blocks_cover_the_range_evenly():
    for count, largest, jobs, smallest in [(0, 5, 2, 1), (1, 5, 8, 1), (103, 10, 4, 1), (103, 1000, 4, 40)]:
        spans = blocks(count, largest, jobs, smallest)
        assert [at for span in spans for at in range(span.start, span.stop)] == list(range(count))
        assert all(0 < span.stop - span.start <= largest for span in spans)
