"""A model whose state exceeds RAM trains, saves and resumes: `python -m bench.resume [WORKLOAD] [MEMORY]`."""

import sys

from bench import common
from bench.side import Side, run
from tierd.sizes import GIB, MIB

DISK_BYTES_A_LAYER = int(1.3 * GIB)
"""Its state on the drive, its activations, and its part of the checkpoint."""


def main(workload: str = "llama-44", memory: str = "2GiB") -> None:
    layers, options = int(workload.removeprefix("llama-")), {"memory": memory}
    with common.scratch((layers + 1) * DISK_BYTES_A_LAYER) as folder, common.daemon(folder):
        checkpoint = str(folder / "checkpoint.pt")
        sides = {
            "2 steps": Side(workload, options, steps=2),
            "1 step, then save": Side(workload, options, steps=1, save=checkpoint),
            "load, then 1 step": Side(workload, options, steps=1, first_step=1, load=checkpoint),
        }
        weights = []
        for name, side in sides.items():
            result = run(side)
            seconds = ", ".join(f"{step['seconds']:.0f}" for step in result["steps"])
            print(f"{name}: peak {result['peak_bytes'] / MIB:,.0f} MiB; steps of {seconds} s", flush=True)
            weights.append(result["weights"])
    print(f"The resumed run's weights are {'identical' if weights[0] == weights[2] else 'DIFFERENT'}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
