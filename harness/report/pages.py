"""report.html, which is one file that opens offline, and report.md with its figures/ folder."""

import base64
import re
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from harness import parity
from harness.labels import label
from harness.report.comparison import Comparison
from harness.report.devices import device_table
from harness.report.plots import MAX_CELLS, draw_plots, drawn_cells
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
_GPU_METHOD = (
    "On a GPU, both keep the data set on the device, and wait for the device at each clock. The "
    "reference has the usual layout there, cudnn.benchmark on and TF32 off. It runs DDP over NCCL, "
    "or over gloo where ranks share a GPU."
)


def write_report(comparison: Comparison, folder: Path) -> Path:
    """Returns the HTML page's path."""
    plots, manifest = draw_plots(comparison, folder), comparison.manifest
    (folder / "figures").mkdir(exist_ok=True)
    for plot in plots:
        write_atomically(folder / "figures" / f"{plot.name}.png", plot.png)

    table = comparison_table(comparison)
    if (count := len(drawn_cells(comparison))) > MAX_CELLS:
        table.notes.append(f"The plots show the first {MAX_CELLS} of {count} cells.")
    devices = device_table(comparison)
    content = {
        "name": manifest["name"],
        "table": table,
        "devices": devices,
        "plots": plots,
        "method": [*_METHOD, _GPU_METHOD] if devices else _METHOD,
        "facts": {
            "Command": manifest["command"],
            "Started": manifest["started"],
            "Settings": label(comparison.fixed, list(comparison.fixed)),
            "Data": " ".join(f"{name}: {x['description']}" for name, x in manifest["data"].items()),
            "Hardware": _hardware(manifest["hardware"]),
            **_gpus(manifest["gpus"]),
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


def _gpus(by_framework: dict[str, list[dict[str, Any] | None]]) -> dict[str, str]:
    facts = {}
    for framework, ranks in by_framework.items():
        if found := list(filter(None, ranks)):
            names = Counter({each["gpu"]: each["name"] for each in found}.values())
            cards = ", ".join(f"{count} x {name}" for name, count in names.items())
            libraries = ", ".join(dict.fromkeys(each["library"] for each in found))
            facts[f"GPUs of {framework}"] = f"{cards}, with {libraries}"
    return facts


def _markdown_text(value: object) -> str:
    """An underscore inside a word has no meaning in Markdown, and is left readable."""
    one_line = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
