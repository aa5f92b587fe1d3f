"""Runs the cases of `make gpu-check`, and writes the report after each."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from bench import common, side
from bench.gpu.cases import CASES, Check
from tierd.sizes import GIB, MIB


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=580, help="a case that runs past them fails")
    parser.add_argument(
        "--small", action="store_true", help="sizes that try the check itself, and mean nothing"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}")
    deadline = time.monotonic() + arguments.seconds

    with common.scratch((1 if arguments.small else 4) * GIB) as folder, common.daemon(folder):
        machine = side.run_module("bench.gpu.links", str(folder), str(16 * MIB if arguments.small else GIB))
        if machine["gpu"] is None:
            sys.exit(f"gpu-check needs a GPU, and torch {machine['torch']} finds none. Nothing was checked.")
        print(
            f"{machine['gpu']}, torch {machine['torch']}; the drive's path is {machine['io_path']}",
            flush=True,
        )
        check = Check(machine, arguments.small, deadline)
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        for name in arguments.names or CASES:
            try:
                CASES[name](check)
            except (side.SideError, subprocess.TimeoutExpired) as error:
                check.require(f"the case {name} runs to its end", False, str(error)[-3000:])
            report = {"format": "tierd-gpu-check", "version": 1, "small": arguments.small, "machine": machine}
            report |= {"figures": check.figures, "verdicts": check.verdicts}
            arguments.report.write_text(json.dumps(report, indent=1))
    print(f"The report is {arguments.report}.")
    sys.exit(any(not verdict["met"] and not verdict["is_target"] for verdict in check.verdicts))


if __name__ == "__main__":
    main()
