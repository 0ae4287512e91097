"""One ordinary checkpoint from the ranks' parts, and a part of one for each rank of any job.

Only a `Strategy` has state that is one rank's alone. A checkpoint lists that by rank, under
"strategy". Whatever the list stands in for, and whatever another number of ranks gets of it, is the
mean over the ranks. Ranks are averaged equally, so a residual's effect is neither lost nor doubled.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import impl
from impl import Tensor
from impl.parallel.layout import Layout, cut, join


class Part(NamedTuple):
    state: Mapping[str, Any] | None  # None if the first replica has the same
    layout: Layout
    own: Mapping[str, Any] | None = None  # "kind", "state", and any of "model" and "optimizer"


def assemble(parts: Sequence[Part]) -> dict[str, Any]:
    """It shares no memory with them."""
    whole: dict[str, Any] = join([(each.state, each.layout) for each in parts if each.state])
    owns = [each.own for each in parts if each.own]
    whole["strategy"] = None
    if any(own["state"] or own["model"] for own in owns):
        whole["strategy"] = copy.deepcopy(owns)
        whole["model"] |= mean([own["model"] for own in whole["strategy"]])
        whole["optimizer"]["state"] |= mean([own["optimizer"] for own in whole["strategy"]])
    return whole


def deal(whole: Mapping[str, Any], layout: Layout, rank: int, ranks: int) -> dict[str, Any]:
    """That rank's part, with its `Part.own` under "strategy". It shares the whole's memory."""
    mine = dict(cut(whole, layout))
    if not (owns := whole.get("strategy")):
        return mine | {"strategy": None}
    common = mean(owns)
    own = mine["strategy"] = owns[rank] if len(owns) == ranks else common
    # What a callback has changed since is the same on every rank.
    if _is_within(common["model"], whole["model"]):
        mine["model"] = {**whole["model"], **own["model"]}
    if _is_within(common["optimizer"], shared := whole["optimizer"]["state"]):
        mine["optimizer"] = {**whole["optimizer"], "state": {**shared, **own["optimizer"]}}
    return mine


def require_kind(saved: Mapping[str, Any], recipe: object) -> None:
    """State of one strategy means nothing to another, and must not be dropped in silence."""
    owns, kind = saved.get("strategy"), type(recipe).__name__
    if owns and owns[0]["kind"] != kind:
        raise ValueError(f"it has state of the strategy {owns[0]['kind']}, but this one is {kind}")


def mean(values: Sequence[Any]) -> Any:
    """Of nested values. Whatever is no tensor of reals, or differs in form, is the first's."""
    first = values[0]
    if isinstance(first, Mapping):
        return {key: mean([each[key] for each in values if key in each]) for key in first}
    if isinstance(first, list | tuple) and all(len(each) == len(first) for each in values):
        return type(first)(map(mean, zip(*values, strict=True)))
    is_real = isinstance(first, Tensor) and first.is_floating_point()
    if not is_real or any(getattr(each, "shape", None) != first.shape for each in values):
        return first
    if all(_is_within(first, each) for each in values[1:]):  # so that rounding changes nothing
        return first
    return impl.stack(values).mean(0)


def _is_within(inner: Any, outer: Any) -> bool:
    if isinstance(inner, Mapping):
        return all(key in outer and _is_within(each, outer[key]) for key, each in inner.items())
    if isinstance(inner, Tensor):
        return isinstance(outer, Tensor) and impl.equal(inner, outer)
    return bool(inner == outer)
