"""The comparison table as text, the same in the terminal, in Markdown and in HTML."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from harness.parity import BY_DESIGN, ORACLE_ON_CPU, WITHOUT_DROPOUT
from harness.report.comparison import Cell, Comparison, Series

MISSING = "-"
_PAIRED = {  # heading: (column, scale, decimals)
    "accuracy %": ("test_accuracy", 100, 2),
    "epoch s": ("epoch_time_s", 1, 3),
    "allReduce MB": ("allreduce_mb_per_epoch", 1, 1),
    "peak MB": ("peak_rss_mb", 1, 0),
}


@dataclass(frozen=True)
class Table:
    headings: list[str]
    key_columns: int  # how many of the first columns name the row
    rows: list[list[str]]
    notes: list[str]  # how to read it
    problems: list[str]  # runs that did not finish, and parity that did not pass


def comparison_table(comparison: Comparison) -> Table:
    headings = [*comparison.axes, "transport", *comparison.our_axes, "speed-up", "parity", *_PAIRED]
    headings += ["sent MB"] * comparison.has_strategies
    torch_alone: list[Series | None] = [None]
    rows = [
        _row(comparison, cell, ours)
        for cell in comparison.cells
        for ours in cell.ours or torch_alone
    ]
    notes = ["Pairs are impl / torch. Speed-up is torch's epoch time over impl's."]
    if (repeats := comparison.manifest["repeats"]) > 1:
        notes.append(f"Medians of {repeats} repeats, with the range of the paired speed-ups.")
    if any(cell.oversubscribed for cell in comparison.cells):
        cores = comparison.manifest["hardware"]["cores"]
        is_spread = comparison.manifest["hardware"].get("hosts", 1) > 1
        limit = "a host has" if is_spread else f"the {cores}"
        is_shared = any(x.shares_gpus for cell in comparison.cells for x in cell.series)
        on_gpus = "ranks that share a GPU, or " * is_shared
        notes.append(f"* Oversubscribed: {on_gpus}more compute threads than {limit} cores.")
    if any(cell.is_emulated for cell in comparison.cells):
        notes.append(
            "Times on an emulated link are those of our transport, slowed to that link. "
            "Torch's is never slowed, so they give no speed-up. Above about 1000 Mbit/s, "
            "a busy machine may itself be slower than the link."
        )
    if comparison.has_strategies:
        notes.append(
            "Sent MB is all that our ranks moved in an epoch. allReduce MB is what one rank "
            "handed to all-reduces, which not every strategy uses. Torch always runs DDP."
        )
    has_both = any(x.ours for x in comparison.cells) and any(x.reference for x in comparison.cells)
    if not has_both:
        notes.append("Only one framework ran, so there is no speed-up and no parity check.")
    if any(cell.has_pairs_apart(ours) for cell in comparison.cells for ours in cell.ours):
        notes.append(
            "A pair whose runs were not both timed by one command gives no speed-up. "
            "Give --fresh to time them together."
        )
    runs = pd.concat(series.runs for cell in comparison.cells for series in cell.series)
    runs = runs.drop_duplicates("run_id")
    notes += _gpu_notes(runs)
    if runs["torch_compile"].eq(True).any():
        notes.append(
            "With torch_compile, torch ran compiled. Parity is checked against eager torch."
        )
    for cell in comparison.cells:
        for series in cell.series:
            title = f"{series.name} {cell.label}".strip()
            reasons = series.runs["eager_reason"].dropna().unique()
            notes += (f"{title}: its step ran uncompiled, since {each}." for each in reasons)
    for strategy, detail in dict.fromkeys(
        zip(runs["strategy"], runs["parity_detail"], strict=True)
    ):
        if str(detail).startswith(BY_DESIGN):
            notes.append(f"Parity of {strategy} is unchecked, since {detail}.")
    if earlier := (runs["invocation"] != comparison.manifest["invocation"]).sum():
        notes.append(f"{earlier} of the runs were timed, wholly or in part, by an earlier command.")
    if restarted := (runs["restarts"] > 0).sum():
        notes.append(f"{restarted} of the runs went on after a stop or a lost worker.")
    if any(WITHOUT_DROPOUT in str(detail) for detail in runs["parity_detail"]):
        notes.append(f"Parity: {WITHOUT_DROPOUT}. The timed runs have it, with different masks.")
    if causes := sorted(set(runs["depends_on_workers"].dropna())):
        notes.append(f"^ The result depends on the worker count, through {'; '.join(causes)}.")
    for name, data in comparison.manifest["data"].items():
        if data["held_out"]:
            notes.append(f"Data set {name}: {data['description']}")
    done = len(runs)
    if done < (planned := repeats * len(comparison.manifest["settings"])):
        notes.append(f"The sweep was stopped after {done} of its {planned} runs.")
    problems = [problem for cell in comparison.cells for problem in _problems(cell, has_both)]
    return Table(headings, headings.index("speed-up"), rows, notes, list(dict.fromkeys(problems)))


def ratio_text(ratios: "pd.Series[float]") -> str:
    """The median, with the range if there are several."""
    if ratios.empty:
        return MISSING
    spread = f" ({ratios.min():.2f}-{ratios.max():.2f})" if len(ratios) > 1 else ""
    return f"{ratios.median():.2f}x{spread}"


def _gpu_notes(runs: pd.DataFrame) -> Iterator[str]:
    on_gpu = runs[runs["device"] == "cuda"]
    if on_gpu.empty:
        return
    skipped = on_gpu[on_gpu["status"] == "skipped"]
    if len(skipped) == len(on_gpu):
        yield "Nothing ran on a GPU, so there is no GPU figure."
    elif len(on_gpu) < len(runs):
        yield "Workers serve both devices, so a CPU run's peak MB may include the GPU's libraries."
    for (framework, error), count in Counter(
        zip(skipped["framework"], skipped["error"], strict=True)
    ).items():
        yield f"Skipped {count} run{'s' * (count > 1)} of {framework} on cuda: {error}"
    if any(ORACLE_ON_CPU in str(detail) for detail in on_gpu["parity_detail"]):
        yield f"Parity on cuda: {ORACLE_ON_CPU}, and impl on the GPU."
    if on_gpu["transport_used"][on_gpu["framework"] == "impl"].eq("nccl").any():
        yield "Under nccl, our transport sees neither the bytes sent nor the waiting."


def _row(comparison: Comparison, cell: Cell, ours: Series | None) -> list[str]:
    lead = ours or cell.series[0]
    transport = ", ".join(lead.runs["transport_used"].dropna().unique()) or MISSING
    is_swept = len({series.runs["transport"].iloc[0] for series in cell.ours}) > 1
    if is_swept and (asked := lead.runs["transport"].iloc[0]) != transport:
        transport += f" ({asked})"
    parities = set(lead.runs["parity"])
    return [
        *(MISSING if cell.settings[a] is None else str(cell.settings[a]) for a in comparison.axes),
        transport,
        *(MISSING if (x := lead.settings[a]) is None else str(x) for a in comparison.our_axes),
        _speed_up(cell, ours) + "*" * cell.oversubscribed,
        next(each for each in ("fail", "pass", "unchecked") if each in parities),
        *(
            " / ".join(figure_text(series, *how) for series in (ours, cell.reference))
            + "^" * (how[0] == "test_accuracy" and cell.depends_on_workers)
            for how in _PAIRED.values()
        ),
        *[figure_text(ours, "sent_mb_per_epoch", 1, 1)] * comparison.has_strategies,
    ]


def _speed_up(cell: Cell, ours: Series | None) -> str:
    ratios = cell.speed_ups(ours) if ours else None
    if ratios is None or ratios.empty:
        pair = filter(None, (ours, cell.reference))
        stopped = [each.runs["status"].iloc[0] for each in pair if each.finished.empty]
        return stopped[0] if stopped else "emulated" if cell.is_emulated else MISSING
    return ratio_text(ratios)


def figure_text(series: Series | None, column: str, scale: float, decimals: int) -> str:
    value = series.median(column) if series else math.nan
    return MISSING if math.isnan(value) else f"{value * scale:.{decimals}f}"


def _problems(cell: Cell, has_both: bool) -> list[str]:
    problems = []
    for series in cell.series:
        if series.is_skipped and cell.settings["device"] == "cuda":  # which has its note
            continue
        title = f"{series.name} {cell.label}".strip()
        for run in series.runs.to_dict("records"):
            if run["status"] != "ok":
                problems.append(f"{title}: {run['status']}. {run['error'].splitlines()[0]}")
            if run["parity"] != "pass" and has_both and series is not cell.reference:
                detail = run["parity_detail"].splitlines()[0]
                if detail.startswith(BY_DESIGN):  # which has its note
                    continue
                problems.append(f"{title}: parity {run['parity']}, {detail}")
    return problems
