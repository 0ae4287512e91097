import gc
import sys
from importlib.util import find_spec
from unittest import mock

import cloudpickle
import hypothesis
import pytest

import impl
from impl.data.bundled import load_mnist
from impl.distributed.spawning import in_group
from tests.cuda import hardware
from tests.markers import Markers, shared_workers
from tests.without import Without

gc.set_threshold(20_000)  # The default of 700 objects slows down the import of torch.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],  # such as `device`
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="the GPU's tests alone, on real GPUs")
    parser.addoption(
        "--without",
        action="append",
        choices=["torch", "cupy"],
        default=["cupy"] if sys.platform == "darwin" else [],
        help="skip the tests that need this package, which is not installed",
    )


def pytest_configure(config):
    without = config.getoption("without")
    if config.getoption("gpu"):
        if reason := impl.backend.gpus.unavailable_reason():
            raise pytest.UsageError(f"--gpu: {reason}.")
        config.option.markexpr = "gpu"
        without = [*without, *(x for x in ("dask", "distributed") if not find_spec(x))]
    config.pluginmanager.register(Without(without))
    config.pluginmanager.register(Markers())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share workers stay in one process, and so do the other slow tests of a file."""
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.xdist_group(shared_workers(item) or item.path.stem))


@pytest.fixture(scope="module", autouse=True)
def _earlier_objects_are_frozen():
    """Or each collection walks all of torch, its tables of ops, and what earlier tests cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _test_code_travels_by_value(request):
    """So that workers do not import the test's module, and torch with it."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(scope="session")
def mnist():
    return load_mnist()


@pytest.fixture
def gpus(request):
    """Real ones under `--gpu`, and otherwise the stand-in's. "cuda" means the last of them."""
    found = hardware.Real() if request.config.getoption("gpu") else hardware.StandIn()
    with found.in_use():
        impl.cuda.set_device(found.count - 1)
        yield found
        impl.cuda.synchronize()  # which raises any fault that the test has left unread


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpus")
    return request.param


@pytest.fixture(scope="session")
def pool():
    from impl.launcher.pool import Pool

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
    from harness.tasks.data import TaskData
    from harness.workers import Workers

    with Workers({"mnist": TaskData.from_files(mnist)}, 4) as workers:
        yield workers


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Under TLS, with two workers on one address and a third on another."""
    from tests import clusters

    with clusters.started(tmp_path_factory.mktemp("cluster"), tls=True) as cluster:
        cluster.start_workers(["127.0.0.1", "127.0.0.1", "127.0.0.2"])
        with cluster.client() as cluster.user:
            cluster.user.wait_for_workers(3, timeout=120)
            yield cluster


@pytest.fixture(scope="module")
def threads():
    """The client of a cluster whose three workers are threads of this process."""
    from tests import clusters

    with clusters.of_threads(3) as client:
        yield client


@pytest.fixture
def undrawn():
    """For tests that do not look at plots: those are made, but their files are left empty."""
    with mock.patch("harness.report.plots.render", return_value=(b"", b"")):
        yield
