"""The notes and problems that a reader must know of before trusting the comparison's numbers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from harness.experiment.labels import counted, listed, strategy_name
from harness.parity.checking import BY_DESIGN, ON_FEW, ORACLE_ON_CPU, WITHOUT_DROPOUT, WITHOUT_LINK
from harness.report.comparison import Comparison, Folder
from harness.report.pairs import Cell
from harness.report.sentence import first_few
from harness.report.series import Series, all_series
from harness.results.reading import Results


def notes_on(comparison: Comparison) -> Iterator[str]:
    """Yield the notes under the comparison table. Only those that apply to its runs appear."""
    if comparison.has_both:
        yield "Pairs are impl / torch. Speed-up is torch's epoch time over impl's."
    yield from on_the_engine(all_series(comparison.cells))
    yield from on_paced_times(all_series(comparison.cells))
    yield from _on_timing(comparison)
    yield from _on_computation(comparison)
    yield from _on_gpus(comparison.runs)
    for folder in comparison.folders:
        for note in _on_the_sweep(folder.results):
            yield f"In {folder.name}: {note}" if folder.name else note


def on_the_engine(series: Iterable[Series]) -> Iterator[str]:
    """Yield a note on the models for which torch computed our runs, if there are any."""
    if models := dict.fromkeys(x.columns["model"] for x in series if x.is_bridged):
        yield (
            f"Torch computed the runs of impl on {listed(models)}. Rankwise divided the batches "
            "and exchanged the gradients, so these times say nothing of its engine."
        )


def on_paced_times(series: Sequence[Series]) -> Iterator[str]:
    """Yield notes on the times that are simulated, and on real ones of ranks that were slowed."""
    if simulated := [x for x in series if x.is_simulated]:
        computes = dict.fromkeys(
            x.settings["compute"]
            if x.has_fixed_times
            else f"measured CPU time, {x.settings['compute']}".removesuffix(", none")
            for x in simulated
        )
        yield (
            "Times on a simulated link are virtual, and are never compared with real ones. The "
            f"training and the bytes are real. Compute: {first_few([*computes], 4)}."
        )
    slowed = (x.settings["compute"] for x in series if not x.is_simulated)
    if computes := dict.fromkeys(compute for compute in slowed if compute != "none"):
        yield (
            f"Real ranks were slowed by sleeping ({first_few([*computes], 4)}). Torch's cannot be, "
            "so those runs have no speed-up over torch."
        )


def problems_in(comparison: Comparison) -> list[str]:
    """List the runs that did not finish or did not pass parity, without repeating a line."""
    lines = (
        f"In {folder.name}: {problem}" if folder.name else problem
        for folder in comparison.folders
        for cell in folder.grid
        for series in cell.series
        for problem in _problems(folder, cell, series)
    )
    return list(dict.fromkeys(lines))


def _on_timing(comparison: Comparison) -> Iterator[str]:
    """Yield notes on what affects the times, such as repeats, shared cores and compilation."""
    cells = comparison.cells
    if (most := max(len(series.runs) for series in all_series(cells))) > 1:
        yield f"Figures are medians of up to {most} seeds and repeats. Brackets give their range."
    if len(comparison.folders) > 1:
        yield "Between folders, times also differ by the machine and its load. They make no ratio."
    if any(cell.oversubscribed for cell in cells):
        is_shared = any(series.shares_gpus for series in all_series(cells))
        on_gpus = "ranks that share a GPU, or " * is_shared
        yield f"* Oversubscribed: {on_gpus}more compute threads than a host has cores."
    if any(cell.is_emulated for cell in cells):
        crossed = [bool(cell.theirs) for cell in cells if cell.is_emulated and comparison.has_both]
        yield (
            "Times on an emulated link are those of our transport, slowed to that link. "
            + "Torch crosses it over our backend, rankwise. " * any(crossed)
            + "A link that torch did not run on gives no speed-up. " * (not all(crossed))
            + "Above about 1000 Mbit/s, a busy machine may itself be slower than the link."
        )
    if any(pair.has_runs_timed_apart for _, pair in comparison.pairs):
        yield (
            "A pair whose runs were not both timed by one command gives no speed-up. "
            "Give --fresh to time them together."
        )
    if any(cell.settings["torch_compile"] for cell in cells):
        yield "With torch_compile, torch ran compiled. Parity is checked against eager torch."
    for cell in cells:
        for series in cell.series:
            for reason in series.runs["eager_reason"].dropna().unique():
                yield f"{cell.name_of(series)}: its step ran uncompiled, since {reason}."


def _on_computation(comparison: Comparison) -> Iterator[str]:
    """Yield notes on what was computed: strategies, limits of parity, and the worker count."""
    runs = comparison.runs
    if comparison.has_sent_bytes:
        yield (
            "Sent MB is all that the ranks moved in an epoch. allReduce MB is what one rank "
            "handed to all-reduces, which not every strategy uses."
            + " Torch's bytes are counted over our backend. Over gloo, only DDP's all-reduces are."
            * ("torch" in comparison.frameworks)
        )
    yield from _on_plain_references(comparison)
    names = (strategy_name(x) for folder in comparison.folders for x in folder.results.settings)
    for name, detail in dict.fromkeys(zip(names, runs["parity_detail"], strict=True)):
        if comparison.has_both and str(detail).startswith(BY_DESIGN):
            yield f"Parity of {name} is unchecked, since {detail}."
    if any(WITHOUT_DROPOUT in str(detail) for detail in runs["parity_detail"]):
        yield f"Parity: {WITHOUT_DROPOUT}. The timed runs have it, with different masks."
    if any(WITHOUT_LINK in str(detail) for detail in runs["parity_detail"]):
        yield f"Parity of a run on an emulated link was {WITHOUT_LINK}."
    if any(ON_FEW in str(detail) for detail in runs["parity_detail"]):
        yield f"Parity of a simulated run was {ON_FEW}."
    if causes := sorted(set(runs["depends_on_workers"].dropna())):
        yield f"^ The result depends on the worker count, through {'; '.join(causes)}."


def _on_plain_references(comparison: Comparison) -> Iterator[str]:
    """Yield a note on the strategies that are compared with plain DDP, for each reason."""
    names: dict[str, list[str]] = {}
    for _, (ours, theirs) in comparison.pairs:
        if ours and theirs and theirs.is_plain and not ours.is_plain:
            reason = ours.distinct_text("why_plain_ddp") or "the sweep has no run of another"
            names.setdefault(reason, []).append(str(strategy_name(ours.columns)))
    for reason, alike in names.items():
        yield f"The reference of {listed(dict.fromkeys(alike))} is plain DDP, since {reason}."


def _on_gpus(runs: pd.DataFrame) -> Iterator[str]:
    """Yield notes on the `cuda` runs: which were skipped, and what their numbers leave out."""
    on_gpu = runs[runs["device"] == "cuda"]
    if on_gpu.empty:
        return
    skipped = on_gpu[on_gpu["status"] == "skipped"]
    if len(skipped) == len(on_gpu):
        yield "Nothing ran on a GPU, so there is no GPU figure."
    elif len(on_gpu) < len(runs):
        yield "Workers serve both devices, so a CPU run's peak MB may include the GPU's libraries."
    reasons = Counter(zip(skipped["framework"], skipped["error"], strict=True))
    for (framework, error), count in reasons.items():
        yield f"Skipped {counted(count, 'run')} of {framework} on cuda: {error}"
    if any(ORACLE_ON_CPU in str(detail) for detail in on_gpu["parity_detail"]):
        yield f"Parity on cuda: {ORACLE_ON_CPU}, and impl on the GPU."
    if on_gpu.loc[on_gpu["framework"] == "impl", "transport_used"].eq("nccl").any():
        yield "Under nccl, our transport sees neither the bytes sent nor the waiting."


def _on_the_sweep(results: Results) -> Iterator[str]:
    """Yield notes on one folder: runs of earlier commands, restarts and held-out test data."""
    runs, manifest = results.runs, results.manifest
    if earlier := runs["invocation"].ne(manifest.invocation).sum():
        yield f"{earlier} of the runs were timed, wholly or in part, by an earlier command."
    if restarted := runs["restarts"].gt(0).sum():
        yield f"{restarted} of the runs went on after a stop or a lost worker."
    for name, data in manifest.data.items():
        if data.held_out:
            yield f"Data set {name}: {data.description}"


def _problems(folder: Folder, cell: Cell, series: Series) -> Iterator[str]:
    """Yield a line for each run of a series that did not finish, or did not pass a parity check.

    A value that diverged and that tuning then dropped is no problem. The tuning table shows it.
    """
    if series.is_skipped and cell.settings["device"] == "cuda":  # `_on_gpus` reports it.
        return
    has_seeds = len(series.runs.index.unique("seed")) > 1
    has_both = folder.results.runs["framework"].nunique() > 1
    is_checked = has_both and series.has_own_parity and not series.departs
    has_failed = series.is_simulated and series.parity == "fail"  # It needs no torch run for that.
    is_dropped = any(series in x.candidates and series is not x.kept for x in folder.tunings)
    for run in series.runs.reset_index().to_dict("records"):
        title = cell.name_of(series) + f" seed={run['seed']}" * has_seeds
        if run["status"] == "ok":
            if run["parity"] != "pass" and (is_checked or has_failed):
                yield f"{title}: parity {run['parity']}, {_first_line(run['parity_detail'])}"
        elif not (is_dropped and run["status"] == "diverged"):
            yield f"{title}: {run['status']}. {_first_line(run['error'])}"


def _first_line(text: object) -> str:
    return str(text).partition("\n")[0]
