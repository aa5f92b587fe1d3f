"""Training with and without tierd: `python -m bench.training [COMPARISON]... [--rounds N]`.

Each side runs in its own process, the sides alternate, and a run's figure is its median step after two
warm-up steps. The first side is the reference for ratios and for the bits of the final weights.
"""

import argparse
import itertools
import sys
from dataclasses import replace

from bench import common
from bench.side import Result, Side, per_step, predictions, run, step_seconds
from tierd.sizes import GIB, MIB
from tierd.text import columns


def _with_a_slow_drive(workload: str, memory: str) -> dict[str, Side]:
    base = Side(workload, batch=(4, 512))
    slow = replace(base, drive_bytes_per_second=20e6)
    return {
        "gradient checkpointing": replace(base, checkpointing=True),
        f"tierd {memory}, 20 MB/s, recompute": replace(slow, options={"memory": memory, "recompute": True}),
        f"tierd {memory}, 20 MB/s": replace(slow, options={"memory": memory}),
    }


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
    "recompute-wide": _with_a_slow_drive("wide", "2150MiB"),
    "recompute-deep": _with_a_slow_drive("deep", "1200MiB"),
}


def compare(sides: dict[str, Side], rounds: int) -> str:
    results: dict[str, list[Result]] = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(rounds), sides.items()):
        results[name].append(run(side))
        print(f"  {name}: {step_seconds(results[name][-1]):.2f} s", file=sys.stderr)
    reference = next(iter(results.values()))
    rows = [
        (
            "",
            "peak MiB",
            "step s",
            "ratio",
            "written MiB",
            "B/param",
            "stall s",
            "hooks s",
            "predicted / measured",
            "bits",
        )
    ]
    for name, own in results.items():
        ratios = [step_seconds(a) / step_seconds(b) for a, b in zip(own, reference, strict=True)]
        written = per_step(own, "written_bytes")
        foreseen = [ratio for result in own for ratio in predictions(result)]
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
                common.spread(foreseen) if foreseen else "",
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
