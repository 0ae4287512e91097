"""The command: `python -m harness.run FILE`."""

import argparse
import io
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from harness.errors import InputError

_EPILOG = """examples:
  python -m harness.run experiments/quick.yaml
  python -m harness.run experiments/dp_sweep.yaml --set repeats=3 --set 'workers=[1, 2]'

exit status: 0 if all went well; 1 if a run failed, diverged or lost parity;
2 for bad input; 130 on Ctrl-C."""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m harness.run",
        usage="%(prog)s FILE [--out DIR] [--set KEY=VALUE ...]",
        description="Train with rankwise and with PyTorch DDP, and write a comparison report.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help="the experiment file")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: results/<name>")
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="replace a setting or a swept list; VALUE is YAML",
    )
    options = parser.parse_args(argv)
    if options.file is None:  # it may have followed --set, which takes every word after it
        options.file = next((word for word in options.set if "=" not in word), None)
        if options.file is None:
            parser.error("give an experiment file, such as experiments/quick.yaml")
        options.set.remove(options.file)
    try:
        return _run(
            Path(options.file), options.set, options.out, f"{parser.prog} {shlex.join(argv)}"
        )
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Stopped: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _run(file: Path, overrides: list[str], out: Path | None, command: str) -> int:
    # Imported here, so that Ctrl-C is already handled and bad input is answered at once.
    started = time.perf_counter()
    from harness.experiment.reading import read_experiment

    experiment = read_experiment(file, overrides)
    from harness.conduct import conduct

    return conduct(experiment, out or Path("results", experiment.name), command, started)


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # exit by way of the clean-up
        if signal.getsignal(ending) is signal.SIG_DFL:  # and not under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    sys.exit(main(sys.argv[1:]))
