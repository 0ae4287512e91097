"""The pytest plugin that marks tests as `slow` or `gpu` by their fixtures, and checks `slow`."""

import multiprocessing.process
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import pytest


def shared_workers(item):
    """Return the name of a fixture with shared worker processes that a test uses, or None."""
    used = set(item.fixturenames) - _parameters(item).keys()
    return next((name for name in ("cluster", "workers", "pool") if name in used), None)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


class Markers:
    """Mark what the fixtures show, and fail a test that starts Python but is not marked `slow`."""

    def pytest_itemcollected(self, item):
        if "gpus" in item.fixturenames or _parameters(item).get("device") == "cuda":
            item.add_marker(pytest.mark.gpu)
        if shared_workers(item):
            item.add_marker(pytest.mark.slow)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        if item.get_closest_marker("slow"):
            return (yield)
        with (
            _spying_on(subprocess.Popen, "__init__") as programs,
            _spying_on(multiprocessing.process.BaseProcess, "start") as children,
        ):
            result = yield
        if children or any(sys.executable in str(call) for call in programs):
            pytest.fail("This test starts Python. Mark it `slow`, for `make test-quick`'s sake.")
        return result


@contextmanager
def _spying_on(owner, name):
    """Give a list that grows by the arguments of each call of a method."""
    calls, method = [], getattr(owner, name)

    def spy(self, *args, **kwargs):
        calls.append((args, kwargs))
        return method(self, *args, **kwargs)

    with mock.patch.object(owner, name, spy):
        yield calls
