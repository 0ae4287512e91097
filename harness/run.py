"""The command: `python -m harness.run FILE`."""

import argparse
import io
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from harness.errors import InputError
from impl.distributed.errors import DistributedError
from impl.distributed.launcher import connecting
from impl.distributed.launcher.signals import exit_by_way_of_clean_up

_EPILOG = """examples:
  python -m harness.run experiments/quick.yaml
  python -m harness.run experiments/dp_sweep.yaml --set repeats=3 --set 'workers=[1, 2]'
  python -m harness.run experiments/transports.yaml --scheduler tcp://10.0.0.1:8786

exit status: 0 if all went well; 1 if a run failed, diverged or lost parity, or if none
could run; 2 for bad input; 130 on Ctrl-C."""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m harness.run",
        usage="%(prog)s FILE [--out DIR] [--set KEY=VALUE ...] [--scheduler ADDRESS] [--fresh]",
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
    parser.add_argument(
        "--fresh", action="store_true", help="do every run again, also those that are finished"
    )
    connecting.add_arguments(parser)
    options = parser.parse_args(argv)
    if options.file is None:  # it may have followed --set, which takes every word after it
        options.file = next((word for word in options.set if "=" not in word), None)
        if options.file is None:
            parser.error("give an experiment file, such as experiments/quick.yaml")
        options.set.remove(options.file)
    try:
        return _run(options, f"{parser.prog} {shlex.join(argv)}")
    except (InputError, connecting.AddressError) as error:
        print(error, file=sys.stderr)
        return 2
    except (OSError, DistributedError) as error:
        print(f"Stopped: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _run(options: argparse.Namespace, command: str) -> int:
    # Imported here, so that Ctrl-C is already handled and bad input is answered at once.
    started = time.perf_counter()
    from harness.experiment.reading import read_experiment

    experiment = read_experiment(Path(options.file), options.set)
    from harness.conduct import conduct
    from harness.results import claimed

    folder = options.out or Path("results", experiment.name)
    with connecting.connected(options) as client, claimed(folder):
        return conduct(experiment, folder, command, started, client, options.fresh)


if __name__ == "__main__":
    exit_by_way_of_clean_up()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    sys.exit(main(sys.argv[1:]))
