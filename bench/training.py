"""Training with and without tierd: `python -m bench.training [COMPARISON]... [--rounds N]`.

Each side runs in its own process, the sides alternate, and a run's figure is its median step after two
warm-up steps. The first side is the reference for ratios and for the bits of the final weights.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from dataclasses import asdict
from typing import Any

from bench import common
from bench.worker import Side
from tierd.sizes import GIB, MIB
from tierd.text import columns

WARM_UP = 2
COMPARISONS = {
    "small": {
        "plain": Side("small"),
        "gradient checkpointing": Side("small", checkpointing=True),
        "tierd 2200MiB": Side("small", {"memory": "2200MiB"}),
        "tierd 2200MiB, activations only": Side("small", {"memory": "2200MiB", "offload": "activations"}),
        "tierd 3000MiB (fits)": Side("small", {"memory": "3000MiB"}),
        "plain, glibc's defaults": Side("small", default_allocator=True),
    },
    "llama-12": {
        "plain": Side("llama-12", steps=4),
        "tierd 1536MiB": Side("llama-12", {"memory": "1536MiB"}, steps=4),
    },
    "accumulation": {
        "plain": Side("llama-1", steps=3, micro_batches=8, clip=True),
        "tierd 1200MiB": Side("llama-1", {"memory": "1200MiB"}, steps=3, micro_batches=8, clip=True),
    },
    "llama-3": {
        "plain": Side("llama-3"),
        "tierd 1GiB": Side("llama-3", {"memory": "1GiB"}),
        "tierd 1GiB, step_in_backward": Side("llama-3", {"memory": "1GiB", "step_in_backward": True}),
    },
    "narrow": {
        "plain": Side("narrow"),
        "tierd 1GiB": Side("narrow", {"memory": "1GiB"}),
    },
}


def run(side: Side) -> dict[str, Any]:
    environment = dict(os.environ)
    if not side.default_allocator:  # Which also stops a job with ample room from relaxing it.
        environment["MALLOC_MMAP_THRESHOLD_"] = str(MIB)
    command = [sys.executable, "-m", "bench.worker", json.dumps(asdict(side))]
    worker = subprocess.run(command, env=environment, capture_output=True, text=True)
    if worker.returncode:
        sys.exit(worker.stderr)
    result: dict[str, Any] = json.loads(worker.stdout)
    return result


def step_seconds(result: dict[str, Any]) -> float:
    return float(statistics.median(step["seconds"] for step in result["steps"][WARM_UP:]))


def per_step(results: list[dict[str, Any]], counter: str) -> float:
    pairs = (pair for result in results for pair in itertools.pairwise(result["steps"][WARM_UP - 1 :]))
    return float(statistics.median(after.get(counter, 0) - before.get(counter, 0) for before, after in pairs))


def compare(sides: dict[str, Side], rounds: int) -> str:
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(rounds), sides.items()):
        results[name].append(run(side))
        print(f"  {name}: {step_seconds(results[name][-1]):.2f} s", file=sys.stderr)
    reference = next(iter(results.values()))
    rows = [("", "peak MiB", "step s", "ratio", "written MiB", "B/param", "stall s", "hooks s", "bits")]
    for name, own in results.items():
        ratios = [step_seconds(a) / step_seconds(b) for a, b in zip(own, reference, strict=True)]
        written = per_step(own, "written_bytes")
        rows.append(
            (
                name,
                f"{max(result['peak_bytes'] for result in own) / MIB:,.0f}",
                common.spread([step_seconds(result) for result in own]),
                common.spread(ratios),
                f"{written / MIB:,.0f}",
                f"{written / own[0]['parameters']:.1f}",
                f"{per_step(own, 'stall_seconds'):.2f}",
                f"{per_step(own, 'hook_seconds'):.3f}",
                "same"
                if all(result["weights"] == reference[0]["weights"] for result in own)
                else "DIFFERENT",
            )
        )
    return columns(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="COMPARISON", help=", ".join(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMPARISONS):
        parser.error(f"no comparison is named {', '.join(unknown)}")
    with common.scratch(16 * GIB) as folder, common.daemon(folder) as status:
        (drive,) = status.drives
        speeds = drive.read_bytes_per_second / 1e9, drive.write_bytes_per_second / 1e9
        print("The drive reads {:.2f} GB/s and writes {:.2f} GB/s.".format(*speeds))
        for name in arguments.names or COMPARISONS:
            print(f"\n{name}\n{compare(COMPARISONS[name], arguments.rounds)}", flush=True)


if __name__ == "__main__":
    main()
