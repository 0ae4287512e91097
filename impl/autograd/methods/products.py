"""Products of matrices and of vectors, and `einsum`, which is built on them."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from impl import dtypes
from impl.autograd import tensor as core
from impl.autograd.methods.operands import (
    array_of,
    as_non_view,
    cast,
    common_shape,
    result_type,
    widened,
)
from impl.ops import products

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor

_Term = list[str | int]  # a letter for each dimension, or a negative int for those of "..."


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Return the matrix product `input @ other`. Both must have the same dtype.

    The last two dimensions are the matrices, and any before them are broadcast as a batch. A vector
    counts as a row on the left or a column on the right, and the result lacks that dimension.

    Examples:
        >>> (impl.ones(5, 2, 3) @ impl.ones(3, 4)).shape
        (5, 2, 4)
        >>> (impl.ones(2, 3) @ impl.ones(3)).shape
        (2,)
    """
    a, b = array_of(input, "matmul"), array_of(other, "matmul")
    if a.dtype != b.dtype:
        raise RuntimeError(f"matmul needs one dtype, got {input.dtype} and {other.dtype}")
    inner, batches = b.shape[-2:][:1], zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    if not inner or a.shape[-1:] != inner or any(m != n and 1 not in (m, n) for m, n in batches):
        raise RuntimeError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    if input.dtype in dtypes.HALVES:
        return matmul(input.float(), other.float()).to(input.dtype)
    if b.ndim == 1:
        return as_non_view(matmul(input, other[:, None])[..., 0])
    if a.ndim == 1:
        return as_non_view(matmul(input[None], other)[..., 0, :])
    if a.ndim > 2 and b.ndim == 2:  # one large product, in place of one for each matrix
        return as_non_view(matmul(input.flatten(0, -2), other).view(*a.shape[:-1], b.shape[1]))
    return core.apply(products.matmul, input, other)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """Return the inner product of two vectors of one length, as a 0-d tensor."""
    return matmul(*_require_ndim(1, "dot", input, tensor))


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply an (n, k) matrix by a (k, m) matrix. For batches and vectors, see `matmul`."""
    return matmul(*_require_ndim(2, "mm", input, mat2))


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Multiply two batches of matrices, (b, n, k) by (b, k, m). Nothing is broadcast."""
    if len(_require_ndim(3, "bmm", input, mat2)[0]) != len(mat2):
        raise RuntimeError(f"bmm needs one batch size, got {input.shape} and {mat2.shape}")
    return matmul(input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Return the matrix of all products of two vectors: `result[i, j] = input[i] * vec2[j]`."""
    return _require_ndim(1, "outer", input, vec2)[0][:, None] * vec2


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between the vectors that lie along `dim` of two tensors.

        y = sum(x1 * x2) / (max(norm(x1), eps) * max(norm(x2), eps))

    The tensors are broadcast first, and the result lacks the dimension `dim`.

    Examples:
        >>> impl.cosine_similarity(impl.tensor([[2.0, 0.0], [0.0, 3.0]]), impl.tensor([-5.0, 0.0]))
        tensor([-1.,  0.])
    """
    shapes = [array_of(x, "cosine_similarity").shape for x in (x1, x2)]
    shape = common_shape("cosine_similarity", shapes)
    if not (dtype := result_type(x1, x2)).is_floating_point:
        raise RuntimeError(f"cosine_similarity needs floating point, got {dtype}. Use float().")
    if eps < 0:
        raise RuntimeError(f"cosine_similarity: eps must be 0 or more, got {eps}")

    def direction(x: Tensor) -> Tensor:
        vectors = widened(cast(x, dtype)).expand(shape)
        length = vectors.norm(2, dim, True).clone()
        length.detach().clamp_(min=eps)  # As in torch, the gradient does not know of this limit.
        return vectors / length

    return cast((direction(x1) * direction(x2)).sum(dim), dtype)


def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply tensors and sum over some dimensions, as an equation in Einstein notation says.

    The equation gives each dimension of each operand a letter, and lists those of the result after
    `->`. The other letters are summed over. Without `->`, the result has the letters that occur
    once, in alphabetical order. `...` stands for any further dimensions, which are broadcast.

    The operands are contracted from left to right, each by one batched matrix product, so their
    order affects the cost. Unlike in torch, an equation cannot take a diagonal, as `"ii->i"` does.

    Examples:
        >>> a = impl.tensor([[1, 2], [3, 4]])
        >>> impl.einsum("ij,ij->i", a, a)
        tensor([ 5, 25])
        >>> queries, keys = impl.ones(8, 5, 16), impl.ones(8, 7, 16)
        >>> impl.einsum("bqd,bkd->bqk", queries, keys).shape
        (8, 5, 7)
    """
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    terms, output = _parse(equation, [array_of(x, "einsum").ndim for x in operands])
    names = list(dict.fromkeys([*output, *(name for term in terms for name in term)]))
    result, *others = (_aligned(*pair, names) for pair in zip(operands, terms, strict=True))
    for number, other in enumerate(others, 2):
        later = {name for term in (output, *terms[number:]) for name in term}
        result = _contract(result, other, [i for i, name in enumerate(names) if name not in later])
    summed = range(len(output), len(names))
    if any(result.size(dim) != 1 for dim in summed):
        return result.sum(summed)
    return result.squeeze(summed)


def _require_ndim(ndim: int, function: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return `a` and `b`, after checking that both have exactly `ndim` dimensions."""
    if array_of(a, function).ndim != ndim or array_of(b, function).ndim != ndim:
        raise RuntimeError(f"{function} takes {ndim}-d tensors, not {a.shape} and {b.shape}")
    return a, b


def _parse(equation: str, ndims: list[int]) -> tuple[list[_Term], _Term]:
    """Check an einsum equation, and return the names of each operand's and the result's dims."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    well_formed = (re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text) for text in (*texts, right))
    if len(texts) != len(ndims) or not all(well_formed):
        raise RuntimeError(f"einsum: {equation!r} is no equation for {len(ndims)} operands")
    spans = [ndim - len(text.replace(".", "")) for text, ndim in zip(texts, ndims, strict=True)]
    terms = list(map(_term, texts, spans))
    if list(map(len, terms)) != ndims:
        raise RuntimeError(f"einsum: {equation!r} does not fit operands of {ndims} dimensions")
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in Counter(left).items() if n == 1 and c != ","))
    output = _term(right, max(spans))
    if len(set(output)) < len(output) or set(output) - {name for term in terms for name in term}:
        raise RuntimeError(f"einsum: {equation!r} has a repeated or unknown name in its output")
    return terms, output


def _term(text: str, span: int) -> _Term:
    """Return the names in one term of an equation, where `...` covers `span` dimensions."""
    before, dots, after = text.partition("...")
    return [*before, *(range(-span, 0) if dots else ()), *after]


def _aligned(operand: Tensor, term: _Term, names: _Term) -> Tensor:
    """Return a view of `operand` with one dimension for each of `names`, in their order.

    `term` names the operand's own dimensions. Those that it lacks get the size 1.
    """
    if len(set(term)) < len(term):
        raise NotImplementedError("einsum: an equation that takes a diagonal is not supported")
    ordered = operand.permute([term.index(name) for name in names if name in term])
    return ordered[tuple(slice(None) if name in term else None for name in names)]


def _contract(a: Tensor, b: Tensor, summed: list[int]) -> Tensor:
    """Multiply two aligned operands and sum over dimensions, by one batched matrix product.

    Of the dimensions in `summed`, it sums those that both operands have, and leaves them with size
    1. The caller sums any that remain.
    """
    sizes = list(zip(a.shape, b.shape, strict=True))
    if any(m != n and 1 not in (m, n) for m, n in sizes):
        raise RuntimeError("einsum: the operands give one name different sizes")
    inner = [i for i in summed if 1 not in sizes[i]]
    batch = [i for i, pair in enumerate(sizes) if 1 not in pair and i not in inner]
    rows = [i for i, (_, n) in enumerate(sizes) if n == 1]
    columns = [i for i, (m, n) in enumerate(sizes) if m == 1 != n]

    def grouped(x: Tensor, *groups: list[int]) -> Tensor:
        """Reorder and reshape `x` so that each group of dimensions becomes one dimension."""
        order = [i for group in groups for i in group]
        moved = x.permute(*order, *(i for i in range(x.ndim) if i not in order))
        return moved.reshape([math.prod(x.size(i) for i in group) for group in groups])

    product = grouped(a, batch, rows, inner) @ grouped(b, batch, inner, columns)
    order = [*batch, *rows, *columns, *inner]
    shape = [1 if i in inner else sizes[i][i in columns] for i in order]
    return product.view(shape).permute([order.index(i) for i in range(a.ndim)])
