import cloudpickle
import hypothesis
import pytest

from harness.workers import Workers
from impl.data.bundled import load_mnist
from impl.distributed.launcher.pool import Pool
from impl.distributed.spawning import in_group

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _test_code_travels_by_value(request):
    """So that workers do not import the test's module, and torch with it."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(scope="session")
def mnist():
    return load_mnist()


@pytest.fixture(scope="session")
def pool():
    with Pool(7) as pool:
        yield pool


@pytest.fixture(scope="session")
def on_ranks(pool):
    """`dist.spawn`, on workers that all tests share."""

    def run(nprocs, fn, *args, transport="auto", timeout=60):
        return pool.run(in_group, (fn, args, transport), nprocs, timeout=timeout)

    return run


@pytest.fixture(scope="session")
def workers(mnist):
    with Workers({"mnist": mnist}, 3) as workers:
        yield workers
