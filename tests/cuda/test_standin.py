"""The stand-in refuses what CuPy would, so that the tests on it can fail."""

import cupy
import numpy as np
import pytest

from impl.backend.cuda import source
from tests.cuda import standin


@pytest.fixture
def a():
    with standin.installed(2):
        cupy.cuda.runtime.setDevice(0)
        yield cupy.asarray(np.arange(4.0), order="C")


def launch(body, *args):
    code = source.code("gates", np.dtype("f8")) + f"\nKERNEL k(i64 n, real* a) {{ {body} }}"
    cupy.RawModule(code=code).get_function("k")((1,), (32,), args)


@pytest.mark.parametrize(
    "call",
    [
        np.asarray,
        lambda a: a + np.ones(4),
        lambda a: np.concatenate([a, np.ones(4)]),
        lambda a: a.__setitem__(..., np.ones(4)),
        lambda a: np.add(a, a, where=a > 0, out=a),
        lambda a: np.add.reduce(a),
        lambda a: a.take(a.astype(int), mode="clip"),
        lambda a: np.argsort(a, stable=True),
        lambda a: a.flags.writeable,
        lambda a: np.copyto(a[1:], a[:-1]),
        lambda a: (cupy.cuda.runtime.setDevice(1), a + 1),
        lambda a: cupy.empty((1,), float, device=0),
        lambda a: launch("", 4.0, a),
        lambda a: launch("", 4, a.astype("f")),
    ],
)
def test_it_refuses(a, call):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        call(a)


def test_results_stay_on_the_gpu_and_a_stray_index_wraps_round(a):
    assert {type(each) for each in (a.sum(), a[0], np.array_equal(a, a))} == {cupy.ndarray}
    assert a[(a + 5).astype(int)].tolist() == [1, 2, 3, 0]
    assert np.isnan(cupy.empty((2,), float).get()).all()


def test_a_blocks_threads_meet_at_barriers_or_it_is_an_error(a):
    launch("a[0] = block_sum(threadIdx.x);", 4, a)
    assert a[0].item() == sum(range(32))
    with pytest.raises(RuntimeError, match="missed a barrier"):
        launch("if (threadIdx.x) __syncthreads();", 4, a)
