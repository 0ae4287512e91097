"""A whole experiment, from the plan to the printed table."""

import time
from pathlib import Path

from rich.console import Console

from harness.experiment.plan import plan
from harness.experiment.reading import Experiment
from harness.progress import Progress
from harness.provenance import describe_environment
from harness.report.comparison import compare
from harness.report.pages import write_report
from harness.report.terminal import print_table
from harness.results import ResultsWriter, read_results
from harness.sweep import Sweep
from harness.workers import Workers


def conduct(experiment: Experiment, folder: Path, command: str, started: float) -> int:
    """Returns the exit status. `started` is the command's start, by `time.perf_counter`."""
    writer = ResultsWriter(folder, experiment, describe_environment(experiment), command)
    groups = plan(experiment)
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        with (
            Workers(experiment.datasets, max(cell.workers for cell in experiment.cells)) as workers,
            Progress(console, [run for group in groups for run in group]) as progress,
        ):
            sweep = Sweep(workers, writer, progress)
            sweep.run(groups)
    except KeyboardInterrupt:
        if writer.records:
            writer.write_tables()  # in case that is what was interrupted
            report = write_report(compare(read_results(folder)), folder)
            console.print(f"Report of the finished runs: {report}", soft_wrap=True)
        raise

    comparison = compare(read_results(folder))
    report = write_report(comparison, folder)
    records = writer.records.values()
    total_s = time.perf_counter() - started
    training_s = sum(record.total_time_s or 0 for record in records)
    console.print(
        f"\nTook {total_s:.0f} s: training {training_s:.0f} s, parity {sweep.parity_s:.0f} s, "
        f"start-up and report {total_s - training_s - sweep.parity_s:.0f} s.\n",
        soft_wrap=True,
    )
    print_table(console, comparison)
    console.print(f"\nReport: {report}", soft_wrap=True)
    return int(any(record.status != "ok" or record.parity == "fail" for record in records))
