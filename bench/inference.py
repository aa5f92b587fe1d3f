"""Forward passes of llama-12 beside Accelerate's disk offload: `python -m bench.inference [--rounds N]`.

Both run in a cgroup, so that the page cache counts, and start with none of the weights cached.
"""

import argparse
import contextlib
import itertools
import json
import os
from pathlib import Path

from bench import cgroup, common
from bench.side import Result, run_peer, step_seconds
from tierd.sizes import GIB, MIB
from tierd.text import columns

LIMIT_BYTES = GIB
SHAPES = [(1, 16, 7), (1, 128, 5), (2, 512, 4)]
"""Rows, tokens, and the number of passes."""
SIDES = {
    "Accelerate, 256 MiB of weights kept": ("accelerate", 256 * MIB),
    "Accelerate, 512 MiB of weights kept": ("accelerate", 512 * MIB),
    "tierd": ("tierd", LIMIT_BYTES - 80 * MIB),  # The rest stands for the daemon.
    "plain, with no limit": ("plain", 0),
}


def run(folder: Path, way: str, nbytes: int) -> Result:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with cgroup.limited(LIMIT_BYTES) if nbytes else contextlib.nullcontext([]) as prefix:
        return run_peer(
            "bench.peers.forward", way, str(folder), str(nbytes), json.dumps(SHAPES), prefix=prefix
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, results = parser.parse_args().rounds, {name: [] for name in SIDES}
    with common.scratch(8 * GIB) as folder, common.daemon(folder):
        run(folder / "model", "save", 0)
        for _, (name, side) in itertools.product(range(rounds), SIDES.items()):
            results[name].append(run(folder / "model", *side))
    rows = [("seconds", *(f"{count} x {tokens}" for count, tokens, _ in SHAPES), "bits")]
    plain = results["plain, with no limit"][0]["logits"]
    for name, own in results.items():
        seconds = (common.spread([step_seconds(r["passes"][i]) for r in own]) for i in range(len(SHAPES)))
        rows.append((name, *seconds, "same" if all(r["logits"] == plain for r in own) else "DIFFERENT"))
    print(columns(rows))


if __name__ == "__main__":
    main()
