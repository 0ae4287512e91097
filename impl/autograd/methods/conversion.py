"""Conversion of a tensor to another dtype or device, or to Python and NumPy values.

The helpers that make new tensors are here too, because the `new_*` methods and `impl/creation.py`
share them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from impl import devices, dtypes
from impl.autograd import tensor as core
from impl.autograd.methods.operands import Operand, as_operand, cast, on_device, values_of
from impl.autograd.mode import grad_mode
from impl.autograd.shapes import Size, Sizes, as_shape
from impl.backend import Array, dispatch, gpus
from impl.backend.arrays import Kernel
from impl.backend.dispatch import as_constant, observe, pure
from impl.backend.memory import full, on_host, require_convertible
from impl.pytree import map_leaves

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


class Options(TypedDict, total=False):
    """The keyword arguments that every function that makes a tensor accepts."""

    dtype: dtypes.dtype | None
    device: devices.Device
    requires_grad: bool
    pin_memory: bool  # See `pin_memory`, for why this needs no work.


def create(
    kernel: Kernel, shape: tuple[int, ...], default: dtypes.dtype, options: Options, *args: Any
) -> Tensor:
    """Make a leaf tensor from `kernel(shape, dtype, *args)`, and apply `options` to it.

    `default` is the dtype if the options name none. The result is moved if the kernel made it on
    another device than the one they name.
    """
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"{name} is not supported. The keywords are dtype, device, requires_grad.")
    if min(shape, default=0) < 0:
        raise RuntimeError(f"a tensor cannot have the shape {shape}")
    device = gpus.resolved(options.get("device"))
    if options.get("pin_memory") and device.type != "cpu":
        raise RuntimeError(f"pin_memory is for tensors on the CPU, not on {device}")
    array = dispatch(kernel, shape, dtypes.named(options.get("dtype") or default)._numpy, *args)
    made = on_device(core.wrap(array), device)
    return made.requires_grad_(options.get("requires_grad", False))


def like(input: Tensor, options: Options) -> Options:
    """Return `options` with `input`'s device filled in, unless they already name a device."""
    return {**options, "device": input.device} if options.get("device") is None else options


def filled(shape: tuple[int, ...], value: Operand, dtype: dtypes.dtype, options: Options) -> Tensor:
    """Make a leaf tensor that is filled with `value`. `dtype` applies if the options name none."""
    value = as_operand(value)
    number = value.item() if isinstance(value, core.Tensor) else value
    dtypes.require_fit(number, dtypes.named(options.get("dtype") or dtype))
    return create(full, shape, dtype, options, number, gpus.resolved(options.get("device")))


def copied(data: Any, dtype: dtypes.dtype | None, options: Options) -> Tensor:
    """Make a leaf tensor from a copy of `data`. `dtype` applies if the options name none.

    With no dtype at all, Python's floats become float32, and arrays and tensors keep their dtype.
    """
    if isinstance(data, core.Tensor):
        return create(
            _converted, data._array.shape, dtype or data.dtype, like(data, options), data._array
        )
    values = np.asarray(given := values_of(data))
    if values.dtype.kind not in "biu" and not dtypes.is_float(values.dtype):
        raise TypeError(f"a tensor holds real numbers, but the data is of type {values.dtype}")
    if dtype := options.get("dtype") or dtype:
        dtype = dtypes.named(dtype)
        if values.size and not (dtype.is_floating_point or isinstance(given, np.ndarray)):
            dtypes.require_fit(values.min().item(), dtype)
            dtypes.require_fit(values.max().item(), dtype)
    elif values.dtype == np.float64 and not _holds_float64(given):
        dtype = dtypes.float32
    else:
        dtype = dtypes.of(np.dtype(values.dtype.type))  # in this machine's order of bytes
    is_ours = isinstance(given, int | float | list | tuple)  # Then NumPy has just made `values`.
    return create(
        _converted, values.shape, dtype, options, as_constant(values) if is_ours else values
    )


@pure
def _converted(shape: tuple[int, ...], dtype: np.dtype[Any], source: Array) -> Array:
    """Return a contiguous copy of `source` as `dtype`. It is a kernel for `create`."""
    require_convertible(source, dtype)
    return source.astype(dtype, "C")


def _holds_float64(data: Any) -> bool:
    """Return whether `data` holds NumPy's float64 values, and not only Python's floats."""
    if isinstance(data, list | tuple):
        return not set(map(type, data)) <= {bool, int, float} and any(map(_holds_float64, data))
    return isinstance(data, np.ndarray | np.generic) and data.dtype == float


def to_device(tree: Any, device: devices.Device) -> Any:
    """Return nested values with their tensors on `device`. Those already there are not copied."""
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, core.Tensor) else leaf, tree)


def shared(data: Any, dtype: dtypes.dtype | None, device: devices.Device) -> Tensor:
    """Return `data` as a tensor of that dtype on that device, with a copy only if it needs one."""
    if isinstance(data, np.ndarray) and (
        data.dtype in dtypes.BY_NUMPY or dtypes.is_bfloat16(data.dtype)
    ):
        data = core.wrap(data.view(np.ndarray))
    if isinstance(data, core.Tensor):
        return to(data, device, dtype)
    return copied(data, None, {"dtype": dtype, "device": device})


def from_sizes_or_values(
    caller: str, args: tuple[Any, ...], dtype: dtypes.dtype, device: devices.Device
) -> Tensor:
    """Make zeros if `args` are sizes, and otherwise a tensor of their one collection of values."""
    if (sizes := sizes_in(caller, args)) is None:
        return shared(args[0], dtype, device)
    return filled(sizes, 0, dtype, {"device": device})


def sizes_in(caller: str, args: tuple[Any, ...]) -> tuple[int, ...] | None:
    """Return the sizes that `args` give, or None if they are one collection of values."""
    sizes = args[0] if len(args) == 1 and isinstance(args[0], Size) else args or (0,)
    if all(isinstance(size, int | np.integer) for size in sizes):
        return as_shape((sizes,))
    if len(args) == 1 and isinstance(args[0], Sequence | np.ndarray | core.Tensor):
        return None
    raise TypeError(f"{caller} takes sizes or a list. Use impl.tensor(values).")


def new(input: Tensor, *args: Any, device: devices.Device = None) -> Tensor:
    """Return zeros of the given sizes, or a list's values, with this tensor's dtype and device.

    Examples:
        >>> impl.arange(3).new(2), impl.ones(3).new([2], device="cpu")
        (tensor([0, 0]), tensor([2.]))
    """
    return from_sizes_or_values(
        "new", args, input.dtype, input.device if device is None else device
    )


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """Return a copy of `data` as a tensor, by default with this tensor's dtype and device."""
    return copied(data, input.dtype, like(input, options))


def new_full(input: Tensor, size: Sizes, fill_value: float, **options: Unpack[Options]) -> Tensor:
    """Return a tensor of `fill_value` in shape `size`, by default with this dtype and device."""
    return filled(as_shape((size,)), fill_value, input.dtype, like(input, options))


def new_zeros(
    input: Tensor, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return zeros of the given sizes, by default with this tensor's dtype and device."""
    return filled(as_shape(sizes, size), 0, input.dtype, like(input, options))


def new_empty(
    input: Tensor, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return a tensor that is meant to be overwritten. Unlike in torch, it is `new_zeros`."""
    return new_zeros(input, *sizes, size=size, **options)


def new_ones(
    input: Tensor, *sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return ones of the given sizes, by default with this tensor's dtype and device."""
    return filled(as_shape(sizes, size), 1, input.dtype, like(input, options))


def to(
    input: Tensor,
    *args: Any,
    dtype: dtypes.dtype | None = None,
    device: devices.Device = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    """Return this tensor with another dtype, on another device, or both.

    Call it as `to(dtype)`, `to(device)`, `to(device, dtype)`, or `to(tensor)` for both of another
    tensor's. If nothing changes, it returns the tensor itself, unless `copy` is true. Gradients
    flow back through the conversion. `non_blocking` is accepted, and changes nothing.

    Examples:
        >>> x = impl.tensor([1.5, -2.5])
        >>> x.to(impl.int64), x.to("cpu") is x
        (tensor([ 1, -2]), True)
    """
    flags = [arg for arg in args if isinstance(arg, bool)]
    for arg in args:
        if isinstance(arg, core.Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, str | devices.device) or type(arg) is int:
            device = arg
        elif not isinstance(arg, bool | None):
            dtype = arg
    result = cast(input if device is None else on_device(input, gpus.resolved(device)), dtype)
    return input.clone() if result is input and (copy or flags[1:] == [True]) else result


def to_type(dtype: dtypes.dtype) -> Callable[[Tensor], Tensor]:
    """Return a method, such as `Tensor.float`, that converts a tensor to `dtype`."""

    def convert(input: Tensor) -> Tensor:
        return cast(input, dtype)

    convert.__doc__ = f"Return this tensor converted to `{dtype}`, or itself if it has that dtype."
    return convert


def to_given_type(input: Tensor, dtype: Any = None) -> Tensor:
    """Return this tensor converted to `dtype`, or itself if it has that dtype.

    A class such as `impl.LongTensor` stands for both a dtype and a kind of device. Unlike in torch,
    `dtype` is required and cannot be a string. `Tensor.dtype` is the present one.
    """
    if dtype is None:
        raise TypeError("type takes a dtype to convert to. The present one is tensor.dtype.")
    if isinstance(dtype, type) and hasattr(dtype, "is_cuda"):
        kind: Any = dtype
        return to(input, None if input.is_cuda == kind.is_cuda else kind.device, kind.dtype)
    return cast(input, dtype)


def type_as(input: Tensor, other: Tensor) -> Tensor:
    """Return this tensor with the dtype and the device of `other`."""
    return to(input, other)


def cpu(input: Tensor) -> Tensor:
    """Return a copy of this tensor on the CPU, or the tensor itself if it is there already."""
    return on_device(input, devices.CPU)


def cuda(input: Tensor, device: devices.Device = None, non_blocking: bool = False) -> Tensor:
    """Return a copy of this tensor on a GPU, or the tensor itself if it is there already.

    The default is the current GPU. The copy never waits for the GPU, whatever `non_blocking` says.
    """
    return on_device(input, gpus.numbered(gpus.index_of(device)))


def pin_memory(input: Tensor) -> Tensor:
    """Return a copy of this tensor on the CPU, from which a copy to a GPU does not wait.

    That is true of any tensor here, since every copy to a GPU passes through pinned memory. So the
    result is an ordinary clone, and unlike in torch there need not be a GPU.
    """
    if input.is_cuda:
        raise RuntimeError(f"pin_memory is for tensors on the CPU, not on {input.device}")
    return input.clone()


def is_floating_point(input: Tensor) -> bool:
    """Return whether the tensor's dtype is float16, bfloat16, float32 or float64."""
    return dtypes.is_float(input._array.dtype)


def numel(input: Tensor) -> int:
    """Return the number of elements in the tensor. `Tensor.nelement` is the same function."""
    return input._array.size


def element_size(input: Tensor) -> int:
    """Return the size of one element in bytes."""
    return input._array.itemsize


def item(input: Tensor) -> float:
    """Return the value of a tensor of one element as a Python float, int or bool.

    On a GPU this waits for the value. A compiled step that calls it cannot be replayed.
    """
    if input._array.size != 1:
        raise RuntimeError(f"a tensor with {input._array.size} elements is not one number")
    return on_host(observe(input._array)).item()


def tolist(input: Tensor) -> Any:
    """Return the values as nested Python lists, or as a number for a 0-d tensor."""
    return values_of(input).tolist()


def numpy(input: Tensor, *, force: bool = False) -> Array:
    """Return a NumPy array that shares this tensor's memory.

    A tensor on a GPU is refused, and so is one that requires grad, except under `no_grad`.
    `force=True` accepts both, and copies a GPU's values to the host. Unlike in torch, bfloat16 is
    accepted, and gives an array of `ml_dtypes.bfloat16`.
    """
    if input.is_cuda and not force:
        raise TypeError(f"NumPy cannot reach a tensor on {input.device}. Use tensor.cpu().numpy().")
    if grad_mode.value and not force and input.requires_grad:
        raise RuntimeError("this tensor requires grad. Use tensor.detach().numpy().")
    return values_of(input).view()


def as_array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> Array:
    """Return the values as a NumPy array, for `np.asarray(tensor)`."""
    return np.array(numpy(input), dtype=dtype, copy=copy)


def as_bool(input: Tensor) -> bool:
    """Return whether the only element is non-zero, for `if tensor:`."""
    return bool(item(input))


def as_int(input: Tensor) -> int:
    """Return the only element as a Python int."""
    return int(item(input))


def as_float(input: Tensor) -> float:
    """Return the only element as a Python float."""
    return float(item(input))


def as_index(input: Tensor) -> int:
    """Return the only element of an integer tensor, so that the tensor can index a list."""
    if is_floating_point(input) or input._array.size != 1:
        raise TypeError("only an integer tensor of one element can be an index")
    return int(item(input))


def iterate(input: Tensor) -> Iterator[Tensor]:
    """Iterate over views of the entries of the first dimension."""
    return (
        iter(input.unbind()) if input.requires_grad else map(input.__getitem__, range(len(input)))
    )


def contains(input: Tensor, value: Operand) -> bool:
    """Return whether any element equals `value`, for `value in tensor`."""
    return bool(input.eq(value).any())


def formatted(input: Tensor, spec: str) -> str:
    """Format a 0-d tensor as its number, so that `f"{loss:.3f}"` works."""
    return format(item(input), spec) if input.ndim == 0 else object.__format__(input, spec)


def to_string(input: Tensor) -> str:
    """Return the values as text, with the device, dtype and history where they are not evident."""
    array = values_of(input)
    array = array.astype(np.float32) if input.dtype is dtypes.bfloat16 else array
    has_fractions = is_floating_point(input) and (array % 1 > 0).any()
    style: Any = {"precision": 4, "floatmode": "fixed" if has_fractions else "maxprec_equal"}
    fields = [np.array2string(array, separator=", ", prefix="tensor(", **style)]
    if input.is_cuda:
        fields.append(f"device='{input.device}'")
    if not array.size and array.ndim > 1:
        fields.append(f"size={array.shape}")
    evident = (dtypes.float32, dtypes.int64, dtypes.bool_) if array.size else (dtypes.float32,)
    if input.dtype not in evident:
        fields.append(f"dtype={input.dtype}")
    if input.requires_grad:
        fields.append(f"grad_fn={input._grad_fn}" if input._grad_fn else "requires_grad=True")
    return f"tensor({', '.join(fields)})"
