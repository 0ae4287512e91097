"""Our own workers stop walking their libraries in collections, and still free what jobs drop."""

import gc
import sys
import types
import weakref

import pytest

from impl.launcher import garbage
from impl.launcher.pool import Pool


def is_frozen(value):
    return not any(each is value for each in gc.get_objects())


def load_a_library(job):
    sys.modules.update({f"made_up_{n}": types.ModuleType("made_up") for n in range(100)})


def test_a_library_that_one_job_loads_is_frozen_for_the_next(pool):
    def look(job):
        return is_frozen(sys.modules["made_up_0"]), is_frozen([]), gc.isenabled()

    pool.run(load_a_library, (), 1)
    assert pool.run(look, (), 1) == [(True, False, True)]


def test_a_kept_value_in_a_cycle_is_freed_when_it_is_replaced(pool):
    def cycle():
        value = type("Data", (), {})()
        value.itself = value
        return value

    def watch(job, value):
        sys.watched = weakref.ref(value)
        sys.modules.update({f"watching_{n}": sys for n in range(100)})

    def is_alive(job, value):
        gc.collect()
        return sys.watched() is not None

    pool.run(watch, (handle := pool.register("cycle", cycle(), "first"),), 1)
    assert pool.run(is_alive, (handle,), 1) == [True]
    assert pool.run(is_alive, (pool.register("cycle", cycle(), "second"),), 1) == [False]


def test_a_borrowed_worker_is_not_frozen(cluster):
    with Pool(1, cluster.user) as pool:
        assert pool.run(lambda job: is_frozen(sys.modules["distributed"]), (), 1) == [False]


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_pause_leaves_the_collector_as_it_was(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with garbage.collection_paused():
            assert not gc.isenabled()
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
