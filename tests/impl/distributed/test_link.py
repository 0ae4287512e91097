"""The emulated link, on a clock that the tests move, and timelines."""

import itertools
import json
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies as st

import impl
import impl.distributed as dist
from impl.distributed.comm.algorithms import hub
from impl.distributed.comm.choice import choose
from impl.distributed.ordered import sum_in_order
from impl.distributed.spawning import in_group
from impl.distributed.transports.emulated import EmulatedLink
from impl.distributed.world import initialized_world


class Carrier:
    """Streams between ranks, each of which holds `room` bytes."""

    name, spin_s = "test", 0

    def __init__(self, streams, rank, room):
        self.streams, self.rank, self.room, self.is_cut = streams, rank, room, False

    def write(self, peer, parts):
        stream = self.streams[self.rank, peer]
        stream += (taken := b"".join(parts)[: self.room - len(stream)])
        return len(taken)

    def read(self, peer, into):
        stream = self.streams[peer, self.rank]
        if self.is_cut and not stream:
            raise ConnectionError
        count = min(len(into), len(stream))
        into[:count] = stream[:count]
        del stream[:count]
        return count


class Network:
    def __init__(self, link, room=10**9):
        self.now, streams = 0.0, defaultdict(bytearray)
        self.carriers = [Carrier(streams, rank, room) for rank in range(3)]
        clock = SimpleNamespace(now=lambda: self.now)
        self.ends = [EmulatedLink(x, link, rank, clock) for rank, x in enumerate(self.carriers)]

    def transfer(self, content, pairs, tick):
        """The time until each destination has the content of its source."""
        started = self.now
        unsent = {pair: memoryview(content) for pair in pairs}
        received = {pair: bytearray() for pair in pairs}
        while True:
            for (source, to), _ in itertools.product(pairs, range(3)):
                rest, into = unsent[source, to], memoryview(bytearray(len(content)))
                unsent[source, to] = rest[self.ends[source].write(to, [rest[:5], rest[5:]]) :]
                received[source, to] += into[: self.ends[to].read(source, into)]
            if all(len(each) == len(content) for each in received.values()):
                assert all(each == content for each in received.values())
                return self.now - started
            self.now += tick


@pytest.mark.parametrize(
    ("pairs", "turns"),
    [([(0, 1)], 1), ([(0, 1), (1, 0)], 1), ([(0, 1), (0, 2)], 2), ([(1, 0), (2, 0)], 2)],
    ids=["one", "both ways", "to two", "from two"],
)
def test_a_transfer_takes_the_latency_and_its_bytes_time_on_each_link(pairs, turns):
    network = Network(dist.Link(8, 30), room=3000)  # far less than is under way at once
    for _ in range(2):
        seconds = network.transfer(bytes(range(250)) * 200, pairs, 0.0002)
        assert seconds == pytest.approx(0.03 + turns * 0.05, abs=0.0005)
        network.now += 1  # a link that was idle has saved nothing up


@pytest.mark.parametrize(("pair", "expected"), [((0, 1), 0.12), ((1, 0), 0.12), ((1, 2), 0.08)])
def test_each_rank_may_have_a_link_of_its_own(pair, expected):
    seconds = Network(dist.Link([4, 8], [10, 30])).transfer(bytes(50_000), [pair], 0.0002)
    assert seconds == pytest.approx(expected, abs=0.0015)  # The faster link's first packet adds.


@given(st.binary(min_size=1, max_size=300), st.integers(1, 100))
def test_bytes_arrive_whole_through_any_carrier(content, room):
    seconds = Network(dist.Link(0.1), room).transfer(content, [(0, 1)], 0.001)
    assert seconds >= len(content) * 8e-5


def test_what_was_sent_before_a_peer_hung_up_still_arrives():
    network, into = Network(dist.Link(8, 30)), memoryview(bytearray(9))
    network.ends[0].write(1, [memoryview(b"goodbye")])
    network.carriers[1].is_cut = True
    assert (network.ends[1].read(0, into), network.ends[0].is_sending()) == (0, True)
    network.now = 1
    assert not network.ends[0].is_sending()
    assert into[: network.ends[1].read(0, into)] == b"goodbye"
    with pytest.raises(ConnectionError):
        network.ends[1].read(0, into)


@pytest.mark.parametrize("transport", ["shm", "tcp", "dask"])
def test_collectives_cross_the_link_and_count_the_same_bytes(pool, transport):
    def work(rank):
        dist.all_reduce(values := impl.arange(600_000.0) * rank)
        carried, sent = initialized_world().endpoint.mailbox, dist.ledger()["all_reduce"].sent_bytes
        assert isinstance(carried.transport, EmulatedLink)
        assert sum(carried.sent) > sent
        return impl.equal(values, impl.arange(600_000.0) * 3), sent, dist.get_backend()

    results = pool.run(in_group, (work, (), transport, "auto", dist.Link(2000, 1)), 3)
    equal, sent, backends = zip(*results, strict=True)
    assert (all(equal), sum(sent), set(backends)) == (True, 4 * 2_400_000, {transport})


@pytest.mark.parametrize(
    ("transport", "link", "ranks", "size", "expected"),
    [
        ("shm", dist.Link(10, 1), 4, 10_000, "halving"),
        ("shm", dist.Link(10, 1), 4, 200_000, "ring"),
        ("simulated", dist.Link(10, 1), 4, 200_000, "halving"),
        ("dask", dist.Link(10, 1), 3, 200_000, "ring"),
        ("shm", dist.Link(10, 1), 4, 400, "hub"),
        ("shm", dist.Link(10, 100), 4, 100_000, "hub"),
        ("tcp", dist.Link(1000, 0.1), 4, 500_000, "ring"),
        ("dask", dist.Link(1000, 0.1), 4, 500_000, "hub"),
        ("tcp", dist.Link(1000, 20), 4, 500_000, "hub"),
        ("tcp", dist.Link(1000, 20), 2, 2_000_000, "swap"),
        ("tcp", dist.Link(10, 1), 64, 1000, "halving"),
        ("tcp", dist.Link(10, 1), 63, 4, "tree"),
        ("tcp", None, 2, 2**18 - 1, "swap"),
        ("tcp", None, 4, 2**18 - 1, "hub"),
        ("tcp", None, 5, 2**18 - 1, "tree"),
        ("tcp", None, 2, 2**18, "ring"),
        ("dask", None, 4, 2**23 - 1, "hub"),
        ("dask", None, 4, 2**23, "ring"),
    ],
)
def test_auto_chooses_by_size_ranks_latency_and_bandwidth(transport, link, ranks, size, expected):
    assert choose(transport, link, ranks, size).__name__ == expected


def test_on_a_link_each_call_and_group_gets_its_algorithm_and_the_ledger_names_it(pool):
    def work(rank):
        pair = dist.new_group([0, 1])
        dist.all_reduce(large := impl.ones(10_000), async_op=True).wait()
        sent = dist.ledger()["all_reduce"].sent_bytes
        dist.all_reduce(small := impl.ones(1))
        if rank < 2:
            dist.all_reduce(impl.ones(100), group=pair)
        return (
            large.mean().item(),
            small.item(),
            sent,
            initialized_world().ledger.algorithms,
        )

    results = pool.run(in_group, (work, (), "shm", "auto", dist.Link(100, 1)), 4)
    used = {"halving": 40_000, "hub": 4}
    assert results == [(4, 4, 60_000, used | {"swap": 400})] * 2 + [(4, 4, 60_000, used)] * 2


def test_the_ledger_names_a_users_algorithm_and_the_sum_that_shards_use(on_ranks):
    def mine(exchange, array, combine):
        hub(exchange, array, combine)

    def work(rank):
        dist.all_reduce(impl.ones(3))
        sum_in_order(impl.ones(1, 5), [1, 1])
        return initialized_world().ledger.algorithms

    assert on_ranks(2, work, algorithm=mine) == [{"mine": 12, "ordered": 20}] * 2


def test_on_a_link_four_ranks_compare_their_headers_in_two_hops(pool):
    def work(rank):
        sent = initialized_world().endpoint.mailbox.sent
        before = list(sent)
        dist.barrier()
        return [peer for peer in range(4) if sent[peer] > before[peer]]

    results = pool.run(in_group, (work, (), "shm", "auto", dist.Link(100, 1)), 4)
    assert results == [[1, 2, 3], [0], [0], [0]]


@pytest.mark.parametrize("options", [(0,), ("fast",), (10, -1), (10, 5000), (float("nan"),)])
def test_a_bad_link_is_refused(options):
    with pytest.raises(ValueError, match="must be"):
        dist.Link(*options)


def test_a_timeline_divides_each_ranks_time_and_is_a_chrome_trace(on_ranks, tmp_path):
    def work(rank):
        with dist.Timeline() as timeline:
            if rank == 1:  # so that rank 0 has to wait, however they are scheduled
                dist.recv(impl.zeros(1), 0)
                time.sleep(0.3)
            else:
                dist.send(impl.zeros(1), 1)
            dist.all_reduce(impl.zeros(1))
        return timeline

    timeline, other = on_ranks(2, work)
    assert timeline.spans == other.spans
    for rank, longest in enumerate([("waiting", "all_reduce"), ("compute", "")]):
        own = [each for each in timeline.spans if each.rank == rank]
        assert all(first.end == second.start for first, second in itertools.pairwise(own))
        assert longest in {(each.activity, each.call) for each in own}
        assert {each.call for each in own} == {"", ["send", "recv"][rank], "all_reduce"}

    timeline.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["name"] for each in events if each["ph"] == "M"] == ["rank 0", "rank 1"]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(timeline.spans[-1].end * 1e6)
    loaded = dist.Timeline.load(tmp_path / "trace.json")
    assert [each[:3] for each in loaded.spans] == [each[:3] for each in timeline.spans]
    loaded.plot(tmp_path / "trace.png")
    assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")
