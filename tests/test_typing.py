"""mypy knows the types in a user's program, and catches its misspelt names."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# Each `type: ignore` marks an error that mypy must find, since it reports one that is not needed.
PROGRAM = """
from typing import assert_type

import impl
from impl import Size, Tensor, nn

x, y = impl.randn(2, 3), impl.tensor([1.0, 2.0, 3.0])

assert_type(x.shape, Size)
assert_type(x.shape[0], int)
assert_type(x.shape[1:], Size)
assert_type(x.size(), Size)
assert_type(x.size(0), int)
assert_type(x.item(), float)
assert_type(x.retains_grad, bool)
assert_type(x.grad, Tensor | None)

assert_type(x.T, Tensor)
assert_type(x.mT, Tensor)
assert_type(x[0], Tensor)
assert_type(x == y, Tensor)
assert_type(x != y, Tensor)
assert_type(2 - x, Tensor)
assert_type(x.add_(1), Tensor)
assert_type(x.float(), Tensor)
assert_type(x.sum(0), Tensor)

assert_type(x.max(), Tensor)
assert_type(x.max(y), Tensor)
assert_type(x.max(0).indices, Tensor)
assert_type(impl.min(x, dim=0, keepdim=True).values, Tensor)
assert_type(x.nonzero(), Tensor)
assert_type(x.nonzero(as_tuple=True), tuple[Tensor, ...])
assert_type(impl.where(x > 0, x, 0), Tensor)
assert_type(impl.where(x > 0), tuple[Tensor, ...])
assert_type(impl.autograd.grad(x, y), tuple[Tensor, ...])

# These names load on first use.
assert_type(impl.distributed.get_rank(), int)
impl.utils.data.DataLoader
impl.data.DistributedSampler
nn.SyncBatchNorm
nn.parallel.DistributedDataParallel
nn.DataParallel

# These are torch's older names.
assert_type(x.new(2), Tensor)
assert_type(nn.init.xavier_uniform(x, gain=2), Tensor)
assert_type(impl.LongTensor([1]) + impl.cuda.FloatTensor(2, 3), Tensor)
assert_type(impl.cuda.get_rng_state_all(), list[Tensor])
impl.cuda.amp.GradScaler(enabled=False)

impl.cuda.FlaotTensor  # type: ignore[attr-defined]
nn.init.xavier_uniform(x, gian=2)  # type: ignore[call-arg]
impl.tensr  # type: ignore[attr-defined]
nn.Linaer  # type: ignore[attr-defined]
impl.data.Nope  # type: ignore[attr-defined]
x.reshpae(6)  # type: ignore[attr-defined]
x.add_(1, alpah=2)  # type: ignore[call-arg]
x.size("0")  # type: ignore[call-overload]
"""


@pytest.mark.slow
def test_mypy_checks_a_users_program(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    # From the root it has the project's strict settings, and shares the cache of `make lint`.
    command = [sys.executable, "-m", "mypy", str(program)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
