import html
import re

import numpy as np
import pandas as pd
import pytest

from harness.parity.checking import BY_DESIGN
from harness.report import plots
from harness.report.comparison import compare
from harness.report.glossary import glossary
from harness.report.pages import write_report
from harness.report.plots.drawing import paper_style
from harness.report.summary import summaries_of
from harness.report.table import number_text
from harness.report.tables import comparison_table, cost_table
from harness.report.terminal import table_lines
from harness.results.code_size import count_lines
from harness.results.records import RunRecord
from tests.harness.conftest import finished


@pytest.fixture
def comparison_of(store):
    return lambda *arguments: compare(store(*arguments))


@pytest.fixture
def unrendered(monkeypatch):
    """Skips turning the figures into files, which takes most of a report's time."""
    monkeypatch.setattr(plots, "render", lambda figure: (b"", b""))


def figures_of(comparison):
    """Return the pages of each plot, by the plot's name."""
    with paper_style():
        return {plot.name: plot.pages for plot, _ in plots.plots_of(comparison)}


def tables_in(page):
    """Yield each table of an HTML page as a list of rows, which are dicts by heading."""

    def texts(tag, part):
        cells = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", part)
        return [html.unescape(re.sub("<.*?>", "", each)) for each in cells]

    for table in re.findall(r"<table.*?</table>", page, re.DOTALL):
        heading, *rows = re.split("<tr.*?>", table)[1:]
        yield [dict(zip(texts("th", heading), texts("td", row), strict=True)) for row in rows]


def test_the_reports_figures_are_those_of_runs_csv(store, unrendered, tmp_path):
    draw = np.random.default_rng(0).uniform
    medians = {  # heading: column, form
        "epoch s": ("epoch_time_s", ".3f"),
        "allReduce MB": ("allreduce_mb_per_epoch", ".1f"),
        "peak MB": ("peak_rss_mb", ".0f"),
        "epochs to target": ("epochs_to_target", "g"),
        "total s": ("total_time_s", ".2f"),
        "start-up s": ("startup_s", ".1f"),
        "CPU %": ("cpu_percent", ".0f"),
    }

    def record_for(run):
        fields = {column: draw(100, 900) for column, _ in medians.values()}
        fields |= {"test_accuracy": draw(0.5, 1), "compute_s": draw(), "communication_s": draw()}
        fields |= {"epochs_to_target": 1 + (draw() < 0.5), "time_to_target_s": draw(2000, 3000)}
        return finished(fields.pop("epoch_time_s"), **fields)

    content = "target_accuracy: 0.5\nrepeats: 2\nsweep: {workers: [1, 2, 4], seed: [0, 1, 2]}"
    comparison = compare(store(content, record_for))
    page = write_report(comparison, tmp_path / "out").read_text()
    markdown = (tmp_path / "out" / "report.md").read_text()
    runs = pd.read_csv(tmp_path / "out" / "runs.csv")
    to_target = {"s to target": runs["epochs_to_target"] * runs["epoch_time_s"]}
    seconds = runs.pivot(
        index=["workers", "seed", "repeat"], columns="framework", values="epoch_time_s"
    )
    ratios = (seconds["torch"] / seconds["impl"]).groupby("workers")
    groups = runs.assign(**to_target).groupby(["workers", "framework"])

    def spread(values, unit=""):
        return f"{values.median():.2f}{unit} ({values.min():.2f}-{values.max():.2f})"

    main, fastest, costs, code = tables_in(page)
    for column in ("our lines", "its lines"):
        total, *modules = (int(row[column].replace(",", "")) for row in code if row[column])
        assert total == sum(modules) > 0
    for workers, first, second in zip((1, 2, 4), main, costs, strict=True):
        row, sides = first | second, [groups.get_group((workers, x)) for x in ("impl", "torch")]
        assert (row["workers"], row["speed-up"]) == (
            str(workers),
            spread(ratios.get_group(workers), "x"),
        )
        assert row["accuracy %"] == " / ".join(spread(x["test_accuracy"] * 100) for x in sides)
        for heading, (column, form) in (medians | {"s to target": ("s to target", ".2f")}).items():
            assert row[heading] == " / ".join(f"{x[column].median():{form}}" for x in sides)
        assert all(f"| {' | '.join(each.values())} |" in markdown for each in (first, second))
    middle = ratios.median()
    headline = f"a median of {middle.median():.2f}x as fast as torch, from {middle.min():.2f}x"
    assert page.index(headline) < page.index("<table")
    assert headline in markdown

    figures = {name: pages[0].axes[0] for name, pages in figures_of(comparison).items() if pages}
    computing = groups["compute_s"].median()[:, "impl"]
    shares = 100 * computing / (computing + groups["communication_s"].median()[:, "impl"])
    for name, lengths in {
        "speed_up": middle,
        "epoch_time": groups["epoch_time_s"].median(),
        "time_to_target": groups["s to target"].median(),
        "allreduce": groups["allreduce_mb_per_epoch"].median()[2:],
        "time_split": np.transpose([shares, 100 - shares]).ravel(),
    }.items():
        assert [bar.get_width() for bar in figures[name].patches] == pytest.approx(list(lengths))
    whiskers = [line.get_xdata() for line in figures["speed_up"].lines[:3]]
    assert np.array(whiskers) == pytest.approx(ratios.agg(["min", "max"]).to_numpy())
    ours = seconds["impl"]
    efficiency = [(100 * ours[1] / ours[n] / n).median() for n in (1, 2, 4)]
    assert figures["scaling"].lines[0].get_ydata() == pytest.approx(efficiency)
    accuracy = groups.get_group((1, "impl"))["test_accuracy"] * 100
    assert figures["accuracy"].lines[0].get_ydata()[-1] == pytest.approx(accuracy.median())
    band = figures["accuracy"].collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == pytest.approx(accuracy.max())
    epochs = pd.read_csv(tmp_path / "out" / "epochs.csv")
    first = epochs[epochs["run_id"].isin(groups.get_group((1, "impl"))["run_id"])]
    losses = first.groupby("epoch")["train_loss"].median()
    assert figures["loss"].lines[0].get_ydata() == pytest.approx(list(losses))

    defined = set(map(html.unescape, re.findall("<dt>(.*?)</dt>", page)))
    evaluations = pd.read_csv(tmp_path / "out" / "evaluations.csv")
    columns = [*runs, *epochs, *evaluations, *main[0], *fastest[0], *costs[0]]
    assert {each for each in columns if "." not in each} <= defined
    assert not re.search(r'(src|href)="(?!data:)', page)


@pytest.mark.parametrize(
    ("content", "ours", "openings"),
    [
        (
            "seed: 0",
            lambda run: finished(4),
            [
                "torch was 2.00x as fast as impl per epoch (over shm).",
                "Each pair was timed once",
                "Parity held in the one",
            ],
        ),
        (
            "repeats: 3",
            lambda run: finished(run.repeat + 1),
            [
                "impl and torch were equally fast",
                "Over its 3 pairs of runs, the speed-up ranged from 0.67x to 2.00x. In 1 comp",
            ],
        ),
        (
            "sweep: {workers: [1, 4]}",
            lambda run: finished(run.settings.workers),
            ["impl was faster in 1 of 2 comparisons, and torch in 1."],
        ),
        (
            "sweep: {workers: [1, 4]}",
            lambda run: finished(1 / run.settings.workers, oversubscribed=run.settings.workers > 1),
            [
                "impl was 2.00x",
                "Oversubscribed, with ranks that share a core or a GPU: impl was 8.00x",
            ],
        ),
        (
            "seed: 0",
            lambda run: finished(1, parity="fail", parity_error=0.5),
            [
                "Where parity failed",
                "Each",
                "Parity failed in 1 of the 1 setting checked. The worst error was 5.0e-01",
            ],
        ),
        (
            "seed: 0",
            lambda run: finished(1, parity="unchecked", parity_detail=BY_DESIGN),
            ["With strategies that send less", "Each", "Parity with torch was not checked."],
        ),
        (
            "seed: 0",
            lambda run: RunRecord("failed", "why"),
            [
                "There is no speed-up, since only runs of torch",
                "An epoch took 2.000 s",
                "Test accuracy",
                "Of 2 runs: 1 failed.",
            ],
        ),
        (
            "link: {mbit_per_s: 1}",
            lambda run: finished(1),
            ["On an emulated link, which both frameworks crossed: impl was 2.00x"],
        ),
        (
            "sweep: {workers: [1, 2]}",
            lambda run: finished(run.settings.workers),
            ["impl was faster in 1 of 2 comparisons, and neither in 1."],
        ),
        (
            "repeats: 2\nsweep: {batch_size: [1, 2, 3]}",
            lambda run: finished(1 / {1: 1, 2: 4, 3: 2}[run.settings.batch_size] ** run.repeat),
            [
                "impl was faster in all 3 comparisons.",
                "The least steady speed-up ranged from 2.00x to 8.00x over its 2 pairs of runs "
                "(batch_size=2",
            ],
        ),
        (
            "target_accuracy: 0.9\nsweep: {seed: [0, 1, 2]}",
            lambda run: finished(1, test_accuracy=0.95, epochs_to_target=run.settings.seed or None),
            [
                "impl was 2.00x",
                "Over its 3",
                "Parity held in the one",
                "Test accuracy ended at 95.00% with impl, and 97.12% with torch. 2 of 6 finished",
            ],
        ),
        (
            "sweep:\n"
            "  link: [none, {mbit_per_s: 9}, {mbit_per_s: 1}, {mbit_per_s: 1, latency_ms: 7}]",
            lambda run: finished(1 + getattr(run.settings.link, "latency_ms", 0)),
            [
                "impl was 2.00x",
                "On an emulated link, which both frameworks crossed: impl was faster in 2 of 3",
                "Each",
                "Parity held in the one",
                "Test accuracy",
                "On the slowest link, an epoch took from 2.000 s (torch emulated 1 Mbit/s 7 ms)",
            ],
        ),
    ],
)
def test_the_summary_says_what_the_runs_do(comparison_of, content, ours, openings):
    comparison = comparison_of(
        content, lambda run: ours(run) if run.settings.framework == "impl" else finished(2)
    )
    texts = [sentence.text for sentence in summaries_of(comparison)[0].sentences]
    assert [text[: len(each)] for text, each in zip(texts, openings, strict=False)] == openings


@pytest.mark.parametrize(
    ("times", "text"),
    [
        ([None] * 3, "missed"),
        ([1, None, None], "2 of 3 missed"),
        ([1, 5, None], "5.00 (1 of 3 missed)"),
    ],
)
def test_a_missed_target_shows_as_missed(comparison_of, times, text):
    def record_for(run):
        seconds = times[run.settings.seed]
        return finished(seconds, epochs_to_target=1) if seconds else finished(1)

    comparison = comparison_of(
        "framework: impl\ntarget_accuracy: 0.9\nsweep: {seed: [0, 1, 2]}", record_for
    )
    table = cost_table(comparison)
    assert table.rows[0][table.headings.index("s to target")] == text
    assert [
        each.get_text() for each in figures_of(comparison)["time_to_target"][0].axes[0].texts
    ] == [text]


@pytest.mark.slow
def test_many_settings_go_on_further_pages_and_no_text_leaves_its_figure(comparison_of):
    comparison = comparison_of(
        f"transport: tcp\nsweep: {{checkpoint_every: {list(range(1, 61))}}}",
        lambda run: finished(run.settings.checkpoint_every or 9),
    )
    figures = figures_of(comparison)
    assert [len(page.axes[0].patches) for page in figures["epoch_time"]] == [31, 30]
    curves = [[x for axes in page.axes for x in axes.lines] for page in figures["loss"]]
    assert len({line.get_label() for page in curves for line in page}) == 61
    for page in curves:
        styles = {line.get_label(): (line.get_color(), line.get_marker()) for line in page}
        assert len(set(styles.values())) == len(styles) <= 15
    for page in (figures["speed_up"][0], figures["loss"][0]):
        with paper_style():
            page.draw_without_rendering()
        for text in (*page.axes[0].texts, *page.legends[0].get_texts()):
            assert page.bbox.count_contains(text.get_window_extent().corners()) == 4


def test_oversubscription_is_marked_in_every_figure_of_times(comparison_of):
    figures = figures_of(
        comparison_of(
            "framework: impl\nsweep: {workers: [1, 4]}",
            lambda run: finished(1, oversubscribed=run.settings.workers == 4),
        )
    )
    names = figures["epoch_time"][0].axes[0].get_yticklabels()
    assert [each.get_text() for each in names] == ["workers=1", "workers=4 *"]
    (rings,) = (x for x in figures["scaling"][0].axes[0].lines if x.get_fillstyle() == "none")
    assert rings.get_xydata().tolist() == [[4, 25]]


def test_traffic_and_time_add_up_over_epochs_and_one_link_stands_for_all(comparison_of):
    def record_for(run):
        bandwidth = getattr(run.settings.link, "mbit_per_s", None)
        if bandwidth is None:
            return finished(1, sent_mb_per_epoch=5)
        needed = {1: 2, 10: 1, 100: None}[bandwidth]
        return finished(70 / bandwidth, sent_mb_per_epoch=6, epochs_to_target=needed)

    links = "[{mbit_per_s: 1}, {mbit_per_s: 10}, {mbit_per_s: 100}, none]"
    fixed = "framework: impl\nworkers: 2\nstrategy: topk\ntarget_accuracy: 0.9"
    figures = figures_of(comparison_of(f"{fixed}\nsweep: {{link: {links}}}", record_for))
    sent, by_traffic, by_bandwidth = (
        figures[name][0].axes[0] for name in ("sent", "accuracy_by_traffic", "time_by_bandwidth")
    )
    assert [bar.get_width() for bar in sent.patches] == [5]
    assert list(by_traffic.lines[0].get_xdata()) == [5, 10]
    assert by_bandwidth.lines[0].get_xydata()[:2].tolist() == [[1, 140], [10, 7]]
    assert [x.get_xdata() for x in by_bandwidth.lines if x.get_gid()] == [[100]]
    assert by_bandwidth.get_title() == "latency 0 ms"


def test_the_table_and_both_figures_give_one_time_to_target_without_evaluation(comparison_of):
    comparison = comparison_of(
        "framework: impl\nworkers: 2\ntarget_accuracy: 0.9\nsweep: {link: [none, {mbit_per_s: 9}]}",
        lambda run: finished(0.34, epochs_to_target=2, time_to_target_s=0.97),
    )
    table, figures = cost_table(comparison), figures_of(comparison)
    assert [row[table.headings.index("s to target")] for row in table.rows] == ["0.68"] * 2
    assert [bar.get_width() for bar in figures["time_to_target"][0].axes[0].patches] == [0.68]
    assert figures["time_by_bandwidth"][0].axes[0].lines[0].get_xydata().tolist() == [[9, 0.68]]
    assert comparison.runs["time_to_target_s"].tolist() == [0.97] * 2


def test_a_run_whose_epochs_are_not_all_there_has_no_time_to_target(comparison_of):
    comparison = comparison_of(
        "framework: impl\ntarget_accuracy: 0.9", lambda run: finished(1, epochs_to_target=3)
    )
    table = cost_table(comparison)
    assert table.rows[0][table.headings.index("s to target")] == "-"


@pytest.mark.parametrize(("has_column", "text"), [(True, "ring (auto)"), (False, "auto")])
def test_a_sweep_of_algorithms_shows_what_auto_chose(store, has_column, text):
    results = store(
        "framework: impl\nworkers: 4\nsweep: {algorithm: [auto, ring]}",
        lambda run: finished(1, algorithm_used="ring"),
    )
    if not has_column:
        del results.runs["algorithm_used"]
    table = comparison_table(compare(results))
    assert [row[table.headings.index("algorithm")] for row in table.rows] == [text, "ring"]


def test_a_loss_that_explodes_flattens_no_other(comparison_of):
    comparison = comparison_of(
        "sweep: {optimizer.lr: [0.1, 9]}",
        lambda run: finished(1, test_accuracy=0.9 if run.settings.optimizer.lr < 1 else 0.999),
    )
    comparison.folders[0].results.evaluations["train_loss"] **= -2
    calm, wild = figures_of(comparison)["loss"][0].axes
    assert (calm.get_yscale(), wild.get_yscale()) == ("linear", "log")
    assert calm.get_ylim()[1] < 200


def test_figures_say_what_they_leave_out(comparison_of, monkeypatch):
    monkeypatch.setattr(plots, "MAX_SERIES", 2)
    _, note = plots.render_plots(comparison_of("framework: impl\nsweep: {batch_size: [1, 2, 3]}"))
    assert note.startswith("The plots show the first 2 of 3 settings.")


@pytest.mark.parametrize(("value", "text"), [(0.0004, "0.00040"), (0.012, "0.012"), (0, "0.000")])
def test_a_small_figure_keeps_two_digits(value, text):
    assert number_text(value, ".3f") == text


def test_an_option_is_defined_by_its_setting(comparison_of):
    comparison = comparison_of("sweep: {optimizer.lr: [1, 2]}")
    terms = glossary([comparison_table(comparison)], comparison)["In this report"]
    assert terms["optimizer.lr"] == "The optimizer's option lr"


def test_only_lines_with_code_are_counted(tmp_path):
    lines = [
        '"""A\ndocstring."""',
        "",
        "# comment",
        "def f():  # 1",
        '    """x"""',
        "    return [",
        "    ]",
    ]
    (tmp_path / "m.py").write_text("\n".join(lines))
    assert count_lines(tmp_path / "m.py") == 3


def test_runs_that_a_table_would_print_alike_stay_apart(comparison_of, tmp_path):
    (tmp_path / "s.py").write_text("import impl.parallel\nS = lambda keep: impl.parallel.TopK()")
    comparison = comparison_of(
        "framework: impl\nstrategy: s.py:S\nsweep: {strategy.keep: [1, 1.0, '1']}",
        lambda run: finished(1),
    )
    assert [row[1] for row in comparison_table(comparison).rows] == [
        f"s.py:S(keep={each})" for each in ("1", "1.0", "'1'")
    ]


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


def test_problems_stand_in_the_report_and_their_text_stays_text(
    comparison_of, unrendered, tmp_path
):
    def record_for(run):
        if run.settings.seed == 1:
            return RunRecord("failed", "<script>|[a](b)\ntraceback", parity_detail="a run failed")
        return finished(1, parity="fail", parity_detail="step 3: the gradient of 1.bias")

    (tmp_path / "$_{<i>$.py").write_text(
        "build = lambda fw, *_: fw.nn.Sequential(fw.nn.Flatten(), fw.nn.Linear(784, 10))"
    )
    content = "name: <b>_x_\nsweep: {seed: [0, 1], model: [mlp, '$_{<i>$.py:build']}"
    write_report(comparison_of(content, record_for), tmp_path / "out")
    page, markdown = ((tmp_path / "out" / f"report.{kind}").read_text() for kind in ("html", "md"))
    for text in (page, markdown):
        assert "impl model=mlp seed=0: parity fail, step 3: the gradient of 1.bias" in text
    assert not re.search("<(script|b|i|y)>", page)
    assert r"impl model=mlp seed=1: failed. \<script\>\|\[a\](b)" in markdown
    assert markdown.startswith(r"# \<b\>\_x\_:")
    assert "| mlp | shm | 1.00x, 1 of 2 failed | fail |" in markdown
    assert "\n\n    run `x`\n    <y>\n" in markdown


@pytest.mark.parametrize(
    ("content", "record", "images"),
    [
        ("framework: torch", finished(1), 6),
        ("framework: impl", finished(1), 6),
        ("seed: 0", RunRecord("failed", "no workers", parity_detail="a run failed"), 0),
    ],
)
def test_a_report_needs_no_pair(comparison_of, unrendered, tmp_path, content, record, images):
    comparison = comparison_of(content, lambda run: record)
    assert write_report(comparison, tmp_path / "out").read_text().count("data:image/png") == images
    assert "x" not in comparison_table(comparison).rows[0][1]
