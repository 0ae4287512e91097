"""What a rank calls to try the collectives, and NumPy's answers."""

import functools

import numpy as np

import impl
import impl.distributed as dist
from impl.distributed import ReduceOp

# Shape, type, and whether the tensor is a strided view.
FORMS = [
    ((), "f4", False),
    ((0, 2), "f4", False),
    ((1,), "i8", False),
    ((3, 7), "f8", True),
    ((4,), "f2", False),
    ((2, 1, 3), "i4", True),
    ((5,), "u1", False),
    ((6,), "?", False),
]
LARGE = ((1400, 1001), "f4", False)  # more than a shared segment, a piece or a Dask call holds
ANSWERS = {
    ReduceOp.SUM: lambda x: x.sum(0, dtype=x.dtype),
    ReduceOp.AVG: lambda x: x.sum(0) / len(x),
    ReduceOp.PRODUCT: lambda x: x.prod(0, dtype=x.dtype),
    ReduceOp.MIN: lambda x: x.min(0),
    ReduceOp.MAX: lambda x: x.max(0),
}


def values(form, *seed):
    """Small whole numbers, so that every order of combining gives exactly the same."""
    shape, dtype, _ = form
    return np.asarray(np.random.default_rng(seed).integers(0, 5, shape, np.uint8)).astype(dtype)


def tensor_on(device, form, *seed):
    made = impl.from_numpy(values(form, *seed)).to(device)
    backwards = list(reversed(range(made.ndim)))
    return (
        impl.stack([made.permute(backwards)] * 2, -1)[..., 0].permute(backwards)
        if form[2]
        else made
    )


def answer(op, form, ranks, *seed):
    return np.asarray(ANSWERS[op](np.stack([values(form, r, *seed) for r in range(ranks)])))


def check(actual, expected):
    """Ranks compare for themselves, so that large tensors need not travel back."""
    actual = actual.numpy(force=True)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.array_equal(actual, expected), (actual, expected)


def calling(async_op):
    def call(collective, *args, **options):
        work = collective(*args, **options, async_op=async_op)
        assert (work.wait() and work.is_completed()) if async_op else work is None

    return call


def all_reduces(rank, device="cpu"):
    cases = [(op, form) for op in ReduceOp for form in FORMS] + [(ReduceOp.AVG, LARGE)]
    cases = [(op, form) for op, form in cases if op is not ReduceOp.AVG or form[1][0] == "f"]
    for number, (op, form) in enumerate(cases):
        calling(number % 3 == 0)(dist.all_reduce, result := tensor_on(device, form, rank), op)
        check(result, answer(op, form, dist.get_world_size()))


def other_collectives(rank, device="cpu"):
    """Every other one is in the background."""
    ranks, tensor = dist.get_world_size(), functools.partial(tensor_on, device)
    everyone = range(ranks)
    for number, form in enumerate([*FORMS, LARGE]):
        root, call = number % ranks, calling(number % 2 == 1)
        op = [ReduceOp.MAX, ReduceOp.SUM][form[1] != "?"] if number else ReduceOp.AVG

        def blanks(form=form):
            return [tensor(form, 99) for _ in everyone]

        call(dist.broadcast, result := tensor(form, rank), root)
        check(result, values(form, root))

        call(dist.reduce, result := tensor(form, rank), root, op)
        check(result, answer(op, form, ranks) if rank == root else values(form, rank))

        results = blanks() if rank == root else []
        call(dist.gather, tensor(form, rank), results or None, root)
        call(dist.all_gather, gathered := blanks(), tensor(form, rank))
        for peer, result in (*enumerate(results), *enumerate(gathered)):
            check(result, values(form, peer))

        parts = [tensor(form, rank, peer) for peer in everyone]
        call(dist.scatter, result := tensor(form, 99), parts if rank == root else None, root)
        check(result, values(form, root, rank))

        call(dist.reduce_scatter, result := tensor(form, 99), parts, op)
        check(result, answer(op, form, ranks, rank))

        call(dist.all_to_all, parts, parts)  # in place, even
        for peer in everyone:
            check(parts[peer], values(form, peer, rank))
        call(dist.barrier)
    return "checked"


def round_a_ring(rank, device="cpu"):
    """By both kinds of send and receive."""
    ranks, tensor = dist.get_world_size(), functools.partial(tensor_on, device)
    right, left = (rank + 1) % ranks, (rank - 1) % ranks
    for form in [*FORMS, LARGE]:
        dist.send(tensor(form, rank), right)  # all at once, which must not deadlock
        result = tensor(form, 99)
        assert dist.recv(result, left) == left
        check(result, values(form, left))
        works = [
            dist.irecv(result := tensor(form, 99)),
            dist.isend(tensor(form, rank, 1), right),
        ]
        assert all(each.wait() for each in works)
        check(result, values(form, left, 1))
    return "checked"
