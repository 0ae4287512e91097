import gc

import cloudpickle
import hypothesis
import pytest

from harness.workers import Workers
from impl.data.bundled import load_mnist
from impl.distributed.launcher.pool import Pool
from impl.distributed.spawning import in_group
from tests import clusters

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share workers stay in one process. The others go to whichever is free."""
    for item in items:
        own_workers = item.nodeid.startswith(("tests/test_", "tests/harness/test_command"))
        half = "impl" if item.nodeid.startswith("tests/impl/") else "rest"
        item.add_marker(pytest.mark.xdist_group(item.path.stem if own_workers else half))
    gc.freeze()  # or each collection walks all of torch and its tables of ops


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

    def run(nprocs, fn, *args, transport="auto", algorithm="auto", timeout=60):
        return pool.run(in_group, (fn, args, transport, algorithm), nprocs, timeout=timeout)

    return run


@pytest.fixture(scope="session")
def workers(mnist):
    with Workers({"mnist": mnist}, 4) as workers:
        yield workers


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Under TLS, with two workers on one address and a third on another."""
    with clusters.started(tmp_path_factory.mktemp("cluster"), tls=True) as cluster:
        cluster.start_workers(["127.0.0.1", "127.0.0.1", "127.0.0.2"])
        with cluster.client() as cluster.user:
            cluster.user.wait_for_workers(3, timeout=120)
            yield cluster


@pytest.fixture(scope="module")
def threads():
    """The client of a cluster whose three workers are threads of this process."""
    with clusters.of_threads(3) as client:
        yield client
