import pytest

from harness.experiment.plan import plan
from harness.provenance import describe_environment
from harness.records import EpochRecord, RunRecord
from harness.report.comparison import compare
from harness.report.drawing import colours_for
from harness.report.pages import write_report
from harness.report.table import comparison_table
from harness.report.terminal import table_lines
from harness.results import ResultsWriter, read_results


def finished(seconds, **fields):
    return RunRecord(
        "ok",
        test_accuracy=0.9712,
        epoch_time_s=seconds,
        allreduce_mb_per_epoch=410.416,
        peak_rss_mb=500,
        transport_used="shm",
        **{"parity": "pass", **fields},
    )


@pytest.fixture
def comparison_of(read, tmp_path):
    """Stores made-up records for an experiment's runs, and reads them back."""

    def comparison_of(content, record_for):
        experiment = read(content)
        writer = ResultsWriter(
            tmp_path, experiment, describe_environment(experiment), "run `x` <y>"
        )
        for run in (run for group in plan(experiment) for run in group):
            record = record_for(run)
            epochs = [EpochRecord(1, 0.5, 0.9, 1.0, 2.0)] if record.status == "ok" else []
            writer.add(run, record, epochs, None)
        return compare(read_results(tmp_path))

    return comparison_of


def test_runs_that_a_table_would_print_alike_stay_apart(comparison_of, tmp_path):
    (tmp_path / "s.py").write_text("import impl.parallel\nS = lambda keep: impl.parallel.TopK()")
    comparison = comparison_of(
        "framework: impl\nstrategy: s.py:S\nsweep: {strategy.keep: [1, 1.0, '1']}",
        lambda run: finished(1),
    )
    assert [row[1] for row in comparison_table(comparison).rows] == [
        f"s.py:S(keep={each})" for each in ("1", "1.0", "'1'")
    ]


def test_more_series_than_colours_each_have_a_style(comparison_of):
    ratios = [each / 20 for each in range(1, 12)]
    comparison = comparison_of(
        f"strategy: topk\nsweep: {{strategy.ratio: {ratios}}}", lambda run: finished(1)
    )
    assert len({(each.value, each.marker) for each in colours_for(comparison.cells).values()}) == 12


def test_the_speed_up_is_the_median_of_paired_ratios(comparison_of):
    seconds = {"impl": [1, 2, 10], "torch": [8, 4, 30]}  # the ratio of the medians would be 4
    comparison = comparison_of(
        "repeats: 3",
        lambda run: finished(seconds[run.settings.framework][run.repeat], oversubscribed=True),
    )
    table = comparison_table(comparison)
    assert dict(zip(table.headings, *table.rows, strict=True)) == {
        "transport": "shm",
        "speed-up": "3.00x (2.00-8.00)*",
        "parity": "pass",
        "accuracy %": "97.12 / 97.12",
        "epoch s": "2.000 / 8.000",
        "allReduce MB": "410.4 / 410.4",
        "peak MB": "500 / 500",
    }


def test_each_row_is_paired_with_its_own_reference(comparison_of):
    def record_for(run):
        settings = run.settings
        if settings.framework == "torch":
            return finished(12 if settings.optimizer.name == "sgd" else 24)
        return finished(1 if settings.transport == "shm" else 3)

    content = "sweep: {optimizer: [sgd, adam], transport: [shm, dask]}"
    table = comparison_table(comparison_of(content, record_for))
    assert [(row[0], row[2]) for row in table.rows] == [
        ("sgd", "12.00x"), ("sgd", "4.00x"), ("adam", "24.00x"), ("adam", "8.00x"),
    ]  # fmt: skip


def test_a_narrow_terminal_gets_every_figure_unbroken(comparison_of):
    content = "repeats: 2\nsweep: {workers: [1, 2], batch_size: [64, 128]}"
    table = comparison_table(comparison_of(content, lambda run: finished(1 + run.repeat)))
    lines = table_lines(table, 80)
    assert max(map(len, lines)) <= 80 < len(table_lines(table, 200)[0])
    for text in (*table.headings, *table.rows[0]):
        assert any(text in line for line in lines)


def test_problems_stand_in_the_report_and_their_text_stays_text(comparison_of, tmp_path):
    def record_for(run):
        if run.settings.seed == 1:
            return RunRecord("failed", "<script>|[a](b)\ntraceback", parity_detail="a run failed")
        return finished(1, parity="fail", parity_detail="step 3: the gradient of 1.bias")

    write_report(comparison_of("name: <b>_x_\nsweep: {seed: [0, 1]}", record_for), tmp_path)
    html, markdown = ((tmp_path / f"report.{kind}").read_text() for kind in ("html", "md"))
    for page in (html, markdown):
        assert "impl seed=0: parity fail, step 3: the gradient of 1.bias" in page
    assert "<script>" not in html
    assert "<b>" not in html
    assert r"impl seed=1: failed. \<script\>\|\[a\](b)" in markdown
    assert markdown.startswith(r"# \<b\>\_x\_:")
    assert "| 1 | - | failed | unchecked | - / - |" in markdown


@pytest.mark.parametrize(
    ("content", "record"),
    [
        ("framework: torch", finished(1)),
        ("framework: impl", finished(1)),
        ("seed: 0", RunRecord("failed", "no workers", parity_detail="a run failed")),
    ],
)
def test_a_report_needs_no_pair(comparison_of, tmp_path, content, record):
    comparison = comparison_of(content, lambda run: record)
    assert write_report(comparison, tmp_path).read_text().count("data:image/png") == 4
    assert "x" not in comparison_table(comparison).rows[0][1]
