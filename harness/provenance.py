"""What a result depends on besides its settings, and the id that names all of it."""

import hashlib
import json
import platform
import re
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import psutil
from dask.system import CPU_COUNT

import impl
from harness.experiment.plan import Run
from harness.experiment.reading import Experiment
from harness.experiment.settings import ModelFile

_PACKAGES = ("impl", "harness", "reference_torch")
_LIBRARIES = ("torch", "numpy", "numba", "dask", "distributed")


def describe_environment(experiment: Experiment) -> dict[str, Any]:
    return {
        "versions": {
            "rankwise": impl.__version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _LIBRARIES},
        },
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cpu": _cpu_name(),
            "cores": CPU_COUNT,  # usable ones: within affinity and cgroup limits
            "memory_gb": round(psutil.virtual_memory().total / 1e9),
        },
        "sources": _sources_digest(),
        "data": {
            name: {"digest": data.digest, "description": data.describe(), "held_out": data.held_out}
            for name, data in experiment.datasets.items()
        },
        "model_files": {
            cell.model.name: cell.model.code.digest
            for cell in experiment.cells
            if isinstance(cell.model, ModelFile)
        },
    }


def run_id(run: Run, environment: dict[str, Any]) -> str:
    """The prefix keeps a spreadsheet from reading an id as a number."""
    own = {
        "data": environment["data"][run.settings.dataset],
        "model_files": environment["model_files"].get(run.settings.model.name),
    }
    facts = json.dumps([run.settings.columns(), run.repeat, environment | own], sort_keys=True)
    return f"{run.settings.framework}-{hashlib.sha256(facts.encode()).hexdigest()[:12]}"


def _sources_digest() -> str:
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for file in sorted(Path(str(resources.files(package))).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or "unknown"
