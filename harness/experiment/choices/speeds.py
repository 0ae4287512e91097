"""How fast the ranks' links are, and how fast the ranks compute."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from harness.experiment.choices.base import Choice
from harness.experiment.choices.values import Count, Integer, Real, folded
from impl.distributed.transports.emulated import MAX_LATENCY_MS


def _by_rank(value: Any) -> Any:
    """Shorten a list by rank, whose last value holds for all further ranks, as far as possible."""
    while isinstance(value, list) and len(value) > 1 and value[-1] == value[-2]:
        value = value[:-1]
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _as_pairs(value: Any) -> Any:
    """Read a mapping as its items, and `none` as an empty one."""
    if not (isinstance(value, dict) or folded(value) in ("none", None)):
        raise ValueError
    return list(value.items()) if isinstance(value, dict) else ()


class NoLink(Choice):
    """No emulated link, so the transport runs at its own speed."""

    name: Literal["none"]


_Rate = Annotated[Real, Field(ge=0.1)]
_Delay = Annotated[Real, Field(ge=0, le=MAX_LATENCY_MS)]
_DELAYS = f"milliseconds from 0 to {MAX_LATENCY_MS}"
_ByRank = BeforeValidator(_by_rank)
_NotEmpty = Field(min_length=1)


class EmulatedLink(Choice):
    """The bandwidth and the latency of an emulated or a simulated network."""

    unset: ClassVar[str] = "none"

    name: Literal["emulated"]
    mbit_per_s: Annotated[_Rate | Annotated[tuple[_Rate, ...], _NotEmpty], _ByRank] = Field(
        description="a bandwidth of 0.1 or more, such as 100, or a list of those by rank"
    )
    latency_ms: Annotated[_Delay | Annotated[tuple[_Delay, ...], _NotEmpty], _ByRank] = Field(
        0.0, description=f"{_DELAYS}, or a list of those by rank"
    )
    ranks_per_host: Count = 1
    host_mbit_per_s: _Rate | None = Field(None, description="none, or a bandwidth of 0.1 or more")
    host_latency_ms: _Delay = Field(0.0, description=_DELAYS)

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if self.ranks_per_host == 1 and (self.host_mbit_per_s or self.host_latency_ms):
            raise ValueError("a speed within hosts needs hosts. Give a ranks_per_host above 1.")
        return self

    def options(self) -> dict[str, Any]:
        """Return the options by name, without those of hosts if there are none."""
        has_hosts = self.ranks_per_host > 1
        return {k: x for k, x in super().options().items() if has_hosts or "host" not in k}


class NoCompute(Choice):
    """No model of compute, so each rank takes the time that it really computes."""

    name: Literal["none"]


_Milliseconds = Annotated[Real, Field(ge=1e-4, le=1e9)]
_SlowRank = tuple[Annotated[Integer, Field(ge=0)], Annotated[Real, Field(ge=1, le=1000)]]


class PacedCompute(Choice):
    """How long each rank computes in a step, with the options of `impl.distributed.Compute`."""

    unset: ClassVar[str] = "none"

    name: Literal["paced"]
    step_ms: _Milliseconds | None = Field(None, description="none, or milliseconds from 0.0001")
    sample_ms: _Milliseconds | None = Field(None, description="none, or milliseconds from 0.0001")
    jitter: Real = Field(0.0, ge=0, le=100, description="a share from 0 to 100, such as 0.1")
    slow: Annotated[frozenset[_SlowRank], BeforeValidator(_as_pairs)] = Field(
        frozenset(), description="none, or ranks with factors from 1 to 1000, such as {3: 2.0}"
    )

    def options(self) -> dict[str, Any]:
        """Return the options by name, with `slow` as a dict in the order of the ranks, or None."""
        others = self.model_dump(exclude={"name", "slow"})
        return others | {"slow": dict(sorted(self.slow)) or None}
