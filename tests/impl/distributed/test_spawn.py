import os
import subprocess
import sys
import threading

import psutil
import pytest

import impl.distributed as dist

SCRIPT = """
import impl
import impl.distributed as dist

print("once")

def work(rank):
    t = impl.tensor([float(rank)])
    dist.all_reduce(t)
    return t.item()

print(dist.spawn(work, args=(), nprocs=4, client=None, transport="auto", timeout=60))
"""


def test_a_script_needs_no_main_guard_and_hears_no_noise(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("once\n[6.0, 6.0, 6.0, 6.0]\n", "")


def test_spawn_listens_on_loopback_and_leaves_nothing_behind():
    def work(rank, driver):
        sockets = [each for pid in (None, driver) for each in psutil.Process(pid).net_connections()]
        return os.getpid(), {each.laddr.ip for each in sockets if each.status == "LISTEN"}

    environment = dict(os.environ)
    pids, hosts = zip(*dist.spawn(work, (os.getpid(),), nprocs=2), strict=True)
    assert hosts == ({"127.0.0.1"}, {"127.0.0.1"})
    assert len(set(pids)) == 2
    assert not any(map(psutil.pid_exists, pids))
    assert dict(os.environ) == environment


def test_workers_end_in_good_order_after_a_job(tmp_path):
    def work(rank):
        sys.open_log = (tmp_path / "log").open("w")
        sys.open_log.write("buffered")

    dist.spawn(work)
    assert (tmp_path / "log").read_text() == "buffered"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"nprocs": 0}, ValueError, "nprocs"),
        ({"transport": "gloo"}, ValueError, "auto, shm, tcp, dask"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"args": 3}, TypeError, "tuple"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be sent"),
        ({"client": "tcp://127.0.0.1:8786"}, TypeError, "must be a distributed.Client"),
        ({"algorithm": "butterfly"}, ValueError, "ring, tree, hub or FILE.py:function"),
        ({"algorithm": "direct", "transport": "tcp"}, ValueError, "needs the transport shm"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        dist.spawn(print, **arguments)


def test_a_collective_outside_a_group_says_what_to_do():
    assert not dist.is_initialized()
    with pytest.raises(dist.DistributedError, match=r"inside dist\.spawn"):
        dist.barrier()
