import functools

import numpy as np
import pytest

import impl
import impl.distributed as dist

pytestmark = pytest.mark.parametrize("transport", ["shm", "dask"])
sizes = pytest.mark.parametrize("ranks", [1, 2, 3, 5])

# The last is larger than a shared slot and than a Dask chunk.
FORMS = [
    ((), "f4"),
    ((0, 2), "f4"),
    ((1,), "i8"),
    ((3, 7), "f8"),
    ((5,), "u1"),
    ((1100, 1001), "f4"),
]


def contribution(rank, shape, dtype):
    return np.asarray(np.random.default_rng(rank).uniform(1, 3, shape)).astype(dtype)


@sizes
def test_all_reduce_gives_every_rank_the_same_bits(on_ranks, transport, ranks):
    def work(rank):
        tensors = [impl.tensor(contribution(rank, *form)) for form in FORMS]
        for tensor in tensors:
            dist.all_reduce(tensor)
        return dist.get_backend(), dist.get_rank(), dist.get_world_size(), tensors

    for rank, (*facts, tensors) in enumerate(on_ranks(ranks, work, transport=transport)):
        assert facts == [transport if ranks > 1 else "none", rank, ranks]
        for form, tensor in zip(FORMS, tensors, strict=True):
            expected = functools.reduce(np.add, (contribution(r, *form) for r in range(ranks)))
            np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_every_reduction(on_ranks, transport):
    def work(rank):
        results = {op.name: impl.tensor([rank + 2.0, -rank]) for op in dist.ReduceOp}
        for op in dist.ReduceOp:
            dist.all_reduce(results[op.name], op)
        return {name: tensor.tolist() for name, tensor in results.items()}

    expected = {"SUM": [9, -3], "AVG": [3, -1], "PRODUCT": [24, 0], "MIN": [2, -2], "MAX": [4, 0]}
    assert on_ranks(3, work, transport=transport) == [expected] * 3


@sizes
def test_broadcast_from_the_last_rank(on_ranks, transport, ranks):
    def work(rank):
        tensors = [impl.tensor(contribution(rank, *form)) for form in FORMS]
        for tensor in tensors:
            dist.broadcast(tensor, src=ranks - 1)
        return tensors

    for tensors in on_ranks(ranks, work, transport=transport):
        for form, tensor in zip(FORMS, tensors, strict=True):
            np.testing.assert_array_equal(tensor.numpy(), contribution(ranks - 1, *form))


def test_views_are_changed_in_place(on_ranks, transport):
    def work(rank):
        matrix = impl.tensor([[1, 2, 3], [4, 5, 6]]) * (rank + 1)
        dist.all_reduce(matrix[:, 0])
        dist.broadcast(matrix.T[1:], src=1)
        return matrix.tolist()

    assert on_ranks(2, work, transport=transport) == [[[3, 4, 6], [12, 10, 12]]] * 2


def test_no_rank_passes_a_barrier_early(on_ranks, transport, tmp_path):
    def work(rank):
        counts = []
        for round in range(20):
            (tmp_path / f"{round}-{rank}").touch()
            dist.barrier()
            counts.append(len(list(tmp_path.glob(f"{round}-*"))))
        return counts

    assert on_ranks(4, work, transport=transport) == [[4] * 20] * 4


def test_mixed_calls_back_to_back_do_not_overwrite_each_other(on_ranks, transport):
    def work(rank):
        wrong = 0
        for i in range(1500 if transport == "shm" else 40):
            tensor = impl.ones(1 + i * 37 % 900, dtype=[impl.int32, impl.float64][i % 2]) * (
                i + rank
            )
            dist.all_reduce(tensor) if i % 3 else dist.broadcast(tensor, i % 4)
            wrong += (tensor != (4 * i + 6 if i % 3 else i + i % 4)).sum().item()
        return wrong

    assert on_ranks(4, work, transport=transport) == [0] * 4


@sizes
def test_the_ledger_counts_payload_and_moved_bytes(on_ranks, transport, ranks):
    def work(rank):
        for _ in range(2):
            dist.all_reduce(impl.ones(1001))
        dist.broadcast(impl.ones(7, dtype=impl.float64), src=0)
        dist.barrier()
        return dist.ledger()

    ledgers = on_ranks(ranks, work, transport=transport)
    for kind, calls, payload, trips in [
        ("all_reduce", 2, 8008, 2),
        ("broadcast", 1, 56, 1),
        ("barrier", 1, 0, 0),
    ]:
        entries = [ledger[kind] for ledger in ledgers]
        expected = (calls, payload) if ranks > 1 else (0, 0)
        assert {(each.calls, each.payload_bytes) for each in entries} == {expected}
        assert sum(each.sent_bytes for each in entries) == trips * (ranks - 1) * payload
