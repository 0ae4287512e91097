"""The table that makes the functions of this package the methods and operators of `Tensor`.

A function's first parameter, `input`, is the method's `self`. A generated method gets its runtime
docstring from the code that makes it. The string below its line is for editors and the API
reference, which read the source without running it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from impl import dtypes
from impl.autograd.methods import (
    arithmetic,
    bits,
    conversion,
    counting,
    indexing,
    inplace,
    joining,
    layout,
    products,
    reductions,
    sampling,
    scattering,
    unary,
)
from impl.autograd.methods.inplace import in_place
from impl.autograd.methods.operands import as_operand

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """Return `function` with its operands swapped, for an operator such as `2 - tensor`."""
    return lambda input, other: function(as_operand(other), input)


class Methods:
    """The base class of `Tensor`, with all its methods that are plain functions of tensors."""

    add = __add__ = __radd__ = arithmetic.add
    sub = __sub__ = arithmetic.sub
    mul = __mul__ = __rmul__ = arithmetic.mul
    div = __truediv__ = arithmetic.div
    floor_divide = __floordiv__ = arithmetic.floor_divide
    remainder = __mod__ = arithmetic.remainder
    pow = __pow__ = arithmetic.pow
    __rsub__ = _reflected(arithmetic.sub)
    __rtruediv__ = arithmetic.rdiv
    __rfloordiv__ = _reflected(arithmetic.floor_divide)
    __rmod__ = _reflected(arithmetic.remainder)
    __rpow__ = _reflected(arithmetic.pow)
    copysign = arithmetic.copysign
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    clamp = clip = arithmetic.clamp
    clamp_min = arithmetic.clamp_min
    clamp_max = arithmetic.clamp_max
    lerp = arithmetic.lerp
    addcmul = arithmetic.addcmul
    addcdiv = arithmetic.addcdiv
    where = arithmetic.where
    masked_fill = arithmetic.masked_fill

    __pos__ = unary.positive
    neg = __neg__ = unary.neg
    abs = __abs__ = unary.abs
    square = unary.square
    reciprocal = unary.reciprocal
    exp = unary.exp
    log = unary.log
    log2 = unary.log2
    log10 = unary.log10
    log1p = unary.log1p
    sqrt = unary.sqrt
    rsqrt = unary.rsqrt
    sin = unary.sin
    cos = unary.cos
    erf = unary.erf
    tanh = unary.tanh
    sigmoid = unary.sigmoid
    relu = unary.relu
    sign = unary.sign
    floor = unary.floor
    ceil = unary.ceil
    round = unary.round
    nan_to_num = unary.nan_to_num

    eq = arithmetic.eq
    ne = arithmetic.ne
    lt = __lt__ = arithmetic.lt
    le = __le__ = arithmetic.le
    gt = __gt__ = arithmetic.gt
    ge = __ge__ = arithmetic.ge
    __eq__ = arithmetic.equals_operator  # type: ignore[assignment]
    __ne__ = arithmetic.differs_operator  # type: ignore[assignment]
    __hash__ = object.__hash__
    isnan = arithmetic.isnan
    isinf = arithmetic.isinf
    isfinite = arithmetic.isfinite
    isclose = arithmetic.isclose
    allclose = arithmetic.allclose
    equal = arithmetic.equal
    logical_not = arithmetic.logical_not
    logical_and = arithmetic.logical_and
    logical_or = arithmetic.logical_or
    logical_xor = arithmetic.logical_xor

    bitwise_not = __invert__ = bits.bitwise_not
    bitwise_and = __and__ = __rand__ = bits.bitwise_and
    bitwise_or = __or__ = __ror__ = bits.bitwise_or
    bitwise_xor = __xor__ = __rxor__ = bits.bitwise_xor
    bitwise_left_shift = __lshift__ = bits.bitwise_left_shift
    bitwise_right_shift = __rshift__ = bits.bitwise_right_shift
    __rlshift__ = _reflected(bits.bitwise_left_shift)
    __rrshift__ = _reflected(bits.bitwise_right_shift)

    sum = reductions.sum
    prod = reductions.prod
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    logsumexp = reductions.logsumexp
    any = reductions.any
    all = reductions.all
    cumsum = reductions.cumsum
    cumprod = reductions.cumprod
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax

    amax = reductions.amax
    amin = reductions.amin
    argmax = reductions.argmax
    argmin = reductions.argmin
    max = reductions.max
    min = reductions.min
    argsort = reductions.argsort
    sort = reductions.sort
    topk = reductions.topk

    matmul = __matmul__ = products.matmul
    dot = products.dot
    mm = products.mm
    bmm = products.bmm
    outer = products.outer

    clone = layout.clone
    is_contiguous = layout.is_contiguous
    contiguous = layout.contiguous
    reshape = layout.reshape
    view = layout.view
    reshape_as = layout.reshape_as
    view_as = layout.view_as
    flatten = layout.flatten
    unflatten = layout.unflatten
    squeeze = layout.squeeze
    unsqueeze = layout.unsqueeze
    permute = layout.permute
    transpose = layout.transpose
    t = layout.t
    expand = layout.expand
    expand_as = layout.expand_as
    flip = layout.flip
    tril = layout.tril
    triu = layout.triu
    diag = layout.diag

    repeat = joining.repeat
    repeat_interleave = joining.repeat_interleave
    roll = joining.roll
    narrow = joining.narrow
    split = joining.split_by
    chunk = joining.chunk
    unbind = joining.unbind

    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    index_select = indexing.index_select
    gather = indexing.gather
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    scatter_reduce = scattering.scatter_reduce
    index_add = scattering.index_add
    masked_scatter = scattering.masked_scatter
    nonzero = indexing.nonzero
    masked_select = indexing.masked_select

    bincount = counting.bincount
    unique = counting.unique

    copy_ = inplace.copy_
    fill_ = inplace.fill_
    zero_ = inplace.zero_
    squeeze_ = inplace.squeeze_
    unsqueeze_ = inplace.unsqueeze_
    add_ = __iadd__ = in_place(add, saves_input=False)
    """Add `alpha * other` to this tensor in place, and return it."""
    sub_ = __isub__ = in_place(sub, saves_input=False)
    """Subtract `alpha * other` from this tensor in place, and return it."""
    mul_ = __imul__ = in_place(mul)
    """Multiply this tensor by `other` in place, and return it."""
    div_ = __itruediv__ = in_place(div)
    """Divide this tensor by `other` in place, and return it. See `div` for `rounding_mode`."""
    floor_divide_ = __ifloordiv__ = in_place(floor_divide)
    """Divide this tensor by `other` in place, rounding down, and return it."""
    remainder_ = __imod__ = in_place(remainder)
    """Replace this tensor in place by `self % other`, and return it."""
    pow_ = __ipow__ = in_place(pow)
    """Raise this tensor to the power `exponent` in place, and return it."""
    bitwise_not_ = in_place(bitwise_not)
    """Flip the bits of each element in place, and return the tensor."""
    bitwise_and_ = __iand__ = in_place(bitwise_and)
    """Replace this tensor in place by `self & other`, and return it."""
    bitwise_or_ = __ior__ = in_place(bitwise_or)
    """Replace this tensor in place by `self | other`, and return it."""
    bitwise_xor_ = __ixor__ = in_place(bitwise_xor)
    """Replace this tensor in place by `self ^ other`, and return it."""
    bitwise_left_shift_ = __ilshift__ = in_place(bitwise_left_shift)
    """Replace this tensor in place by `self << other`, and return it."""
    bitwise_right_shift_ = __irshift__ = in_place(bitwise_right_shift)
    """Replace this tensor in place by `self >> other`, and return it."""
    copysign_ = in_place(copysign)
    """Give each element the sign of `other` in place, and return the tensor."""
    clamp_ = clip_ = in_place(clamp)
    """Limit each element to the range from `min` to `max` in place, and return the tensor."""
    lerp_ = in_place(lerp)
    """Move this tensor in place towards `end` by the fraction `weight`, and return it."""
    addcmul_ = in_place(addcmul)
    """Add `value * tensor1 * tensor2` to this tensor in place, and return it."""
    addcdiv_ = in_place(addcdiv)
    """Add `value * tensor1 / tensor2` to this tensor in place, and return it."""
    masked_fill_ = in_place(masked_fill, saves_input=False)
    """Set the elements where `mask` is true to `value` in place, and return the tensor."""
    neg_ = in_place(neg)
    """Negate each element in place, and return the tensor."""
    abs_ = in_place(abs)
    """Take the absolute value of each element in place, and return the tensor."""
    exp_ = in_place(exp)
    """Raise e to each element in place, and return the tensor."""
    log_ = in_place(log)
    """Take the natural logarithm of each element in place, and return the tensor."""
    sqrt_ = in_place(sqrt)
    """Take the square root of each element in place, and return the tensor."""
    tanh_ = in_place(tanh)
    """Take the hyperbolic tangent of each element in place, and return the tensor."""
    sigmoid_ = in_place(sigmoid)
    """Apply `sigmoid` to each element in place, and return the tensor."""
    relu_ = in_place(relu, saves_input=False)
    """Set the negative elements to zero in place, and return the tensor."""
    sign_ = in_place(sign)
    """Replace each element in place by -1, 0 or 1 for its sign, and return the tensor."""
    floor_ = in_place(floor)
    """Round each element down in place, and return the tensor."""
    round_ = in_place(round)
    """Round each element in place, with halves to the even integer, and return the tensor."""
    nan_to_num_ = in_place(nan_to_num, saves_input=False)
    """Replace NaNs and infinities by numbers in place, and return the tensor."""
    tril_ = in_place(tril)
    """Set the elements above the diagonal to zero in place, and return the tensor."""
    triu_ = in_place(triu)
    """Set the elements below the diagonal to zero in place, and return the tensor."""
    scatter_ = in_place(scatter, saves_input=False)
    """Write `src` in place at the positions `index` along `dim`, and return the tensor."""
    scatter_add_ = in_place(scatter_add, saves_input=False)
    """Add `src` in place at the positions `index` along `dim`, and return the tensor."""
    scatter_reduce_ = in_place(scatter_reduce)
    """Combine `src` in place at the positions `index` along `dim`, and return the tensor."""
    index_add_ = in_place(index_add, saves_input=False)
    """Add `alpha * source` in place to the entries `index` of `dim`, and return the tensor."""
    masked_scatter_ = in_place(masked_scatter, saves_input=False)
    """Write the elements of `source` in place where `mask` is true, and return the tensor."""

    uniform_ = sampling.uniform_
    normal_ = sampling.normal_
    random_ = sampling.random_
    bernoulli_ = sampling.bernoulli_
    bernoulli = sampling.bernoulli
    multinomial = sampling.multinomial

    new = conversion.new
    new_tensor = conversion.new_tensor
    new_full = conversion.new_full
    new_zeros = conversion.new_zeros
    new_empty = conversion.new_empty
    new_ones = conversion.new_ones
    to = conversion.to
    type_as = conversion.type_as
    cpu = conversion.cpu
    cuda = conversion.cuda
    pin_memory = conversion.pin_memory
    is_floating_point = conversion.is_floating_point
    numel = nelement = conversion.numel
    element_size = conversion.element_size
    item = conversion.item
    tolist = conversion.tolist
    numpy = conversion.numpy
    __array__ = conversion.as_array
    __array_priority__ = 1000  # so that NumPy leaves `np.float32(2) * tensor` to `__rmul__`
    __bool__ = conversion.as_bool
    __int__ = conversion.as_int
    __float__ = conversion.as_float
    __index__ = conversion.as_index
    __iter__ = conversion.iterate
    __contains__ = conversion.contains
    __format__ = conversion.formatted
    __repr__ = conversion.to_string
    type = conversion.to_given_type
    bool = conversion.to_type(dtypes.bool_)
    """Return this tensor converted to `impl.bool`, or itself if it has that dtype."""
    byte = conversion.to_type(dtypes.uint8)
    """Return this tensor converted to `impl.uint8`, or itself if it has that dtype."""
    char = conversion.to_type(dtypes.int8)
    """Return this tensor converted to `impl.int8`, or itself if it has that dtype."""
    short = conversion.to_type(dtypes.int16)
    """Return this tensor converted to `impl.int16`, or itself if it has that dtype."""
    int = conversion.to_type(dtypes.int32)
    """Return this tensor converted to `impl.int32`, or itself if it has that dtype."""
    long = conversion.to_type(dtypes.int64)
    """Return this tensor converted to `impl.int64`, or itself if it has that dtype."""
    half = conversion.to_type(dtypes.float16)
    """Return this tensor converted to `impl.float16`, or itself if it has that dtype."""
    bfloat16 = conversion.to_type(dtypes.bfloat16)
    """Return this tensor converted to `impl.bfloat16`, or itself if it has that dtype."""
    float = conversion.to_type(dtypes.float32)
    """Return this tensor converted to `impl.float32`, or itself if it has that dtype."""
    double = conversion.to_type(dtypes.float64)
    """Return this tensor converted to `impl.float64`, or itself if it has that dtype."""


# A generated function, or one that has another name in its module, takes its first name above.
# That is the name that `help()` and error messages show, and that pickle looks up.
for _name, _method in vars(Methods).items():
    if inspect.isfunction(_method) and vars(Methods).get(_method.__name__) is not _method:
        if hasattr(_method, "__wrapped__") and _name.endswith("_"):  # `in_place` made it
            _method.__doc__ = f"Compute `{_method.__name__}` in place, and return this tensor."
        _method.__name__, _method.__qualname__ = _name, f"Tensor.{_name}"
        _method.__module__ = "impl"
