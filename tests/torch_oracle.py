"""Runs one function under both frameworks and compares everything that comes out."""

import functools

import numpy as np
import torch

import impl


class _OnGpu:
    """`impl`, but the tensors that a test makes are on the GPU. Those that `impl` makes are not."""

    def __getattr__(self, name):
        found = getattr(impl, name)
        is_maker = name in ("tensor", "empty", "zeros", "ones", "full", "linspace", "randn")
        return functools.partial(found, device="cuda") if is_maker else found


OURS = {"cpu": impl, "cuda": _OnGpu()}


def values(tensor):
    return tensor.numpy(force=True)


def assert_close(ours, theirs, tolerance=1e-5):
    np.testing.assert_allclose(
        values(ours), values(theirs), rtol=tolerance, atol=tolerance / 10, strict=True
    )


def assert_matches_torch(function, *inputs, device="cpu"):
    """`function(fw, *tensors)`. An input is an array, or the shape of a random float32 one."""
    random = np.random.default_rng(0)
    arrays = [
        random.standard_normal(each, np.float32) if isinstance(each, tuple) else each
        for each in inputs
    ]
    ours, theirs = (
        [fw.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
        for fw in (OURS[device], torch)
    )
    result, expected = function(OURS[device], *ours), function(torch, *theirs)
    assert_close(result, expected)
    assert result.device.type == device
    assert result.requires_grad == expected.requires_grad
    if expected.requires_grad:
        upstream = np.asarray(random.standard_normal(result.shape), values(result).dtype)
        result.backward(impl.tensor(upstream, device=device))
        expected.backward(torch.tensor(upstream))
    for mine, other, array in zip(ours, theirs, arrays, strict=True):
        np.testing.assert_array_equal(values(mine), array)
        assert (mine.grad is None) == (other.grad is None)
        if other.grad is not None:
            assert_close(mine.grad, other.grad)


def torch_state(model):
    return {name: torch.tensor(values(each)) for name, each in model.state_dict().items()}
