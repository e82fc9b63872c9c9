import itertools
import threading

import pytest

from kireji.common.background import Background, map_ahead


def test_jobs_keep_their_order_and_an_error_skips_those_behind_it():
    background, gate, done = Background("test"), threading.Event(), []
    for job in (gate.wait, lambda: done.append(1), lambda: 1 / 0, lambda: done.append(2)):
        background.submit(job)
    assert not done and not background.is_idle
    gate.set()
    with pytest.raises(ZeroDivisionError):
        background.wait()
    background.submit(done.append, 3)
    background.wait()
    assert done == [1, 3]


def test_mapping_ahead_runs_several_at_once_and_keeps_the_order():
    together = threading.Barrier(3, timeout=10)

    def work(number):
        return together.wait() * 0 + number if number < 3 else number

    assert list(itertools.islice(map_ahead(work, itertools.count(), 3), 7)) == list(range(7))
