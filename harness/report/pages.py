"""report.html, which is one file that opens offline, and report.md with its figures/ folder."""

import base64
import re
from pathlib import Path
from typing import Any

import jinja2

from harness import parity
from harness.labels import label
from harness.report.comparison import Comparison
from harness.report.plots import MAX_CELLS, draw_plots
from harness.report.table import comparison_table
from impl.files import write_atomically

_METHOD = (
    "Both frameworks start from the same weights and see the same batches, on Dask workers with "
    "the same thread and allocator settings. The batch size is the global one.",
    "An epoch's time includes batching, and leaves out evaluation and warm-up. Runs that give "
    "a speed-up ran one after the other, in an order that turns round with each repeat.",
    "The reference uses fused optimisers, gradients as bucket views, channels-last convolution and "
    "tensors in memory. It runs DDP over gloo, or plain torch on one worker.",
    f"Parity compares the loss, every gradient and every update over {parity.STEPS} steps, each "
    f"from the same state. It passes if no relative error is above {parity.LIMIT:g}.",
    "Peak memory is the largest resident size of a rank, with its libraries and the data set.",
)


def write_report(comparison: Comparison, folder: Path) -> Path:
    """Returns the HTML page's path."""
    plots, manifest = draw_plots(comparison, folder), comparison.manifest
    (folder / "figures").mkdir(exist_ok=True)
    for plot in plots:
        write_atomically(folder / "figures" / f"{plot.name}.png", plot.png)

    table = comparison_table(comparison)
    if len(comparison.cells) > MAX_CELLS:
        table.notes.append(
            f"The plots show the first {MAX_CELLS} of {len(comparison.cells)} cells."
        )
    content = {
        "name": manifest["name"],
        "table": table,
        "plots": plots,
        "method": _METHOD,
        "facts": {
            "Command": manifest["command"],
            "Started": manifest["started"],
            "Settings": label(comparison.fixed, list(comparison.fixed)),
            "Data": " ".join(f"{name}: {x['description']}" for name, x in manifest["data"].items()),
            "Hardware": _hardware(manifest["hardware"]),
            "Versions": ", ".join(" ".join(each) for each in manifest["versions"].items()),
        },
    }
    # Every value that a template prints is escaped for its format.
    for name, escaping in (
        ("report.md", jinja2.Environment(finalize=_markdown_text)),
        ("report.html", jinja2.Environment(autoescape=True)),
    ):
        templates = escaping.overlay(
            loader=jinja2.PackageLoader("harness.report", "templates"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        page = templates.get_template(f"{name}.jinja").render(content, base64=_base64)
        write_atomically(folder / name, page.encode(errors="replace"))
    return folder / "report.html"


def _hardware(facts: dict[str, Any]) -> str:
    text = "{cpu}, {cores} cores, {memory_gb} GB, {system}".format(**facts)
    if facts.get("cluster") == "borrowed":
        text += f", on {facts['hosts']} host{'s' * (facts['hosts'] > 1)} of an existing cluster"
    return text


def _markdown_text(value: object) -> str:
    """An underscore inside a word has no meaning in Markdown, and is left readable."""
    one_line = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
