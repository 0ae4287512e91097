"""Eight numbers that the CPU works on at once, as a value for Numba loops.

Numba vectorises simple loops by itself, but it cannot keep a tile of sums in registers. These few
operations on LLVM's vector type can, and LLVM maps them to whatever the processor has.

An array (n, LANES) holds a vector at each index. An array (n,) holds one number for all the lanes:
reading repeats it, and adding to it adds them all. No bounds are checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 8


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_Vector)
class _InRegister(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _Vector) -> None:
        number = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(number, LANES))


@intrinsic  # type: ignore[untyped-decorator]
def zeros(typing_context: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant_null(signature.return_type)

    return _Vector(like.dtype)(like), emit


@intrinsic  # type: ignore[untyped-decorator]
def load(typing_context: Any, array: Any, base: Any, offset: Any) -> Any:
    """array[base + offset]"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_address(context, builder, array, *args), align=1)
        if array.ndim == 2:
            return value
        empty = context.get_constant_null(signature.return_type)
        first = builder.insert_element(empty, value, cgutils.int32_t(0))
        return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, LANES)(None))

    return _Vector(array.dtype)(array, base, offset), emit


@intrinsic  # type: ignore[untyped-decorator]
def add_to(typing_context: Any, array: Any, base: Any, offset: Any, vector: Any) -> Any:
    """array[base + offset] += vector"""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, terms = _address(context, builder, array, *args[:3]), [args[3]]
        if array.ndim == 1:
            terms = [builder.extract_element(args[3], cgutils.int32_t(i)) for i in range(LANES)]
        total = builder.load(address, align=1)
        for term in terms:
            total = builder.fadd(total, term)
        builder.store(total, address, align=1)

    return types.void(array, base, offset, vector), emit


@intrinsic  # type: ignore[untyped-decorator]
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where there is one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(args[0], args[1], flags=["contract"])
        return builder.fadd(product, args[2], flags=["contract"])

    return c(a, b, c), emit


def _address(context: Any, builder: Any, kind: Any, array: Any, base: Any, offset: Any) -> Any:
    """In two steps, so that the first can be taken outside a loop over `offset`."""
    item = context.get_value_type(_Vector(kind.dtype) if kind.ndim == 2 else kind.dtype)
    start = builder.bitcast(
        context.make_array(kind)(context, builder, array).data, item.as_pointer()
    )
    return builder.gep(builder.gep(start, [base]), [offset])
