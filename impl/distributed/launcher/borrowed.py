"""Workers of a cluster that someone else runs: found, checked, held, and left as they were."""

import asyncio
import pickle
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from distributed.comm import get_address_host

from impl import usercode
from impl.distributed.errors import DistributedError, SchedulerLostError
from impl.distributed.launcher import rpc, survey
from impl.distributed.launcher.crew import Crew
from impl.distributed.launcher.machines import Machine
from impl.distributed.launcher.packing import pack

_ARRIVAL_S = 10  # how long to wait for workers that may be starting
_REPLACEMENT_S = 4  # the same, for a job that can do with fewer
_PROMPT_S = 1  # how long to wait for further answers once enough workers are free
_ANSWER_S = 15
_STAY_AWAKE_S = 2


@dataclass(frozen=True)
class Needs:
    """What the workers must have in the driver's version."""

    libraries: tuple[str, ...] = ("numpy", "numba", "distributed", "cloudpickle")
    packages: tuple[str, ...] = ("impl",)


class _Worker(NamedTuple):
    address: str
    machine: Machine | None = None
    holder: str | None = None
    fault: str | None = None  # completes "The worker at ..."
    is_busy: bool = False  # with ordinary tasks, one of which must end before it can take a rank

    @property
    def is_free(self) -> bool:
        return not (self.holder or self.fault)


class BorrowedWorkers:
    borrowed = True

    def __init__(self, client: Any, counts: range, timeout: float, needs: Needs) -> None:
        """As many as the highest of `counts`, or after a short wait as many as there are."""
        self._client, self._needs = client, needs
        self._versions = survey.versions(needs.libraries, needs.packages)
        self._closed = threading.Event()
        self.crew, chosen = self._acquire(counts, timeout)
        try:
            self.addresses = [each.address for each in chosen]
            self.machines = [each.machine for each in chosen if each.machine]
            here = Machine.here().process
            remote = [rank for rank, each in enumerate(self.machines) if each.process != here]
            self.crew.ask(remote, "learn", pack(usercode.own_modules()))
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._keep_scheduler_awake, daemon=True).start()

    def all_alive(self) -> bool:
        return set(self.addresses) <= set(self._addresses())

    def close(self) -> None:
        self._closed.set()
        self.crew.release()

    def _acquire(self, counts: range, timeout: float) -> tuple[Crew, list[_Worker]]:
        """All or nothing, so that two jobs never each hold half of what they need."""
        started = time.monotonic()
        while True:
            count = counts[0 if time.monotonic() - started > _REPLACEMENT_S else -1]
            workers = rpc.start(self._client, self._survey(self._addresses(), count)).result()
            chosen = _best([each for each in workers if each.is_free], counts[-1])
            if len(chosen) >= count and (crew := self._claim(chosen, max(timeout, _ANSWER_S))):
                return crew, chosen
            enough = sum(not each.fault for each in workers) >= count
            if time.monotonic() - started > (timeout if enough else min(timeout, _ARRIVAL_S)):
                raise DistributedError(_shortage(workers, count, timeout))
            time.sleep(random.SystemRandom().uniform(0.3, 1))  # out of step with other jobs

    def _claim(self, workers: list[_Worker], seconds: float) -> Crew | None:
        crew, is_claimed = Crew(self._client, [each.address for each in workers]), False
        try:
            is_claimed = crew.claim(seconds)
        finally:
            if not is_claimed:
                crew.release()
        return crew if is_claimed else None

    def _addresses(self) -> list[str]:
        async def ask() -> list[str]:
            return list(await asyncio.wait_for(self._client.scheduler.ncores(), _ANSWER_S))

        try:
            return rpc.start(self._client, ask()).result()
        except (OSError, AttributeError, RuntimeError):  # the last two: the client has closed
            raise SchedulerLostError(
                "the scheduler does not answer. It has stopped, is frozen or is cut off."
            ) from None

    async def _survey(self, addresses: list[str], count: int) -> list[_Worker]:
        """A worker that is slow to answer holds the job up only if it is needed."""
        found = {each: _Worker(each, fault="does not answer") for each in addresses}
        started = time.monotonic()
        pending = {asyncio.create_task(self._inspect(each)) for each in addresses}
        while pending:
            done, pending = await asyncio.wait(pending, timeout=0.2)
            found |= {task.result().address: task.result() for task in done}
            enough = sum(each.is_free for each in found.values()) >= count
            if time.monotonic() - started > (_PROMPT_S if enough else _ANSWER_S):
                break
        for task in pending:
            task.cancel()
        return list(found.values())

    async def _inspect(self, address: str) -> _Worker:
        ours = "{}.{}".format(*sys.version_info)
        try:
            python = (await rpc.request(self._client, address, "versions"))["host"]["python"]
            if not python.startswith(f"{ours}."):  # then it could not even read the survey
                return _Worker(address, fault=f"has Python {python}, not {ours}")
            reply = await rpc.request(
                self._client,
                address,
                "run",
                function=pack(survey.survey, by_value=[survey]),
                args=pickle.dumps((self._needs.libraries, self._needs.packages)),
            )
            facts = reply["result"]
        except Exception as error:
            return _Worker(address, fault=f"cannot be inspected ({error!r})")
        faults = [
            f"has {name} {theirs}, not {self._versions[name]}" if theirs else f"has no {name}"
            for name, theirs in facts["versions"].items()
            if theirs != self._versions[name]
        ]
        machine, fault = Machine(**facts["machine"]), " and ".join(faults)
        return _Worker(address, machine, facts["holder"], fault, facts["is_busy"])

    def _keep_scheduler_awake(self) -> None:
        """Calls to actors are no tasks, so a scheduler with an idle timeout would shut down."""
        with suppress(Exception):  # the client has closed, which the job notices for itself
            while not self._closed.wait(_STAY_AWAKE_S):
                task = self._client.submit(int, pure=False)
                self._closed.wait(_STAY_AWAKE_S)
                task.release()


def host_of(address: str) -> str:
    """The IP address that a rank on that worker may listen on."""
    return "127.0.0.1" if address.startswith("inproc:") else get_address_host(address)


def _best(workers: list[_Worker], count: int) -> list[_Worker]:
    """Idle ones first, and then on as few hosts as possible."""
    sizes = Counter(host_of(each.address) for each in workers if not each.is_busy)
    return sorted(workers, key=lambda x: (x.is_busy, -sizes[host_of(x.address)], x.address))[:count]


def _shortage(workers: list[_Worker], count: int, timeout: float) -> str:
    accounts = defaultdict(list)
    for each in workers:
        if not each.is_free:
            accounts[each.fault or f"is held by {each.holder}"].append(each.address)
    details = "".join(
        f" The worker at {first}{f' (like {len(more)} more)' * bool(more)} {account}."
        for account, (first, *more) in accounts.items()
    )
    needs = f"the job needs {count} worker{'s' * (count > 1)}"
    if len(workers) < count:
        return f"{needs}, one for each rank, and the cluster has {len(workers)}. Start more."
    if (suitable := sum(not each.fault for each in workers)) < count:
        differs = any(account.startswith("has ") for account in accounts)
        remedy = " Workers need the same versions as this process." * differs
        return (
            f"{needs}, and {suitable} of the cluster's {len(workers)} can be used.{details}{remedy}"
        )
    free = sum(each.is_free for each in workers)
    return f"{needs}, and after {timeout:g} s {free} of {len(workers)} are free.{details}"
