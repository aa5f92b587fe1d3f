"""Layouts of a folder of CSV files through the real command, and the rule's speed on generated buffers."""

import argparse
import csv
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tierd.cli.buffer_file import read_buffers
from tierd.plan.layout import SEARCH_SECONDS, Buffer, check_layout, footprint_bytes, lay_out, peak_load_bytes
from tierd.text import columns


def file_row(path: Path, seconds: float, seeds: int) -> list[str]:
    buffers = read_buffers(path.read_bytes()).buffers
    peak_bytes = peak_load_bytes(buffers)
    footprints, wall_seconds = [], []
    for seed in range(seeds):
        command = ["tierd", "plan", "layout", str(path), f"--seconds={seconds}", f"--seed={seed}"]
        started = time.monotonic()
        done = subprocess.run([sys.executable, "-m", *command], capture_output=True, check=True)
        wall_seconds.append(time.monotonic() - started)
        offsets = [int(row["offset"]) for row in csv.DictReader(done.stdout.decode().splitlines())]
        check_layout(buffers, offsets)
        footprints.append(footprint_bytes(buffers, offsets))
    return [
        path.stem,
        f"{len(buffers):,}",
        f"{peak_bytes:,}",
        ratio(footprint_bytes(buffers, lay_out(buffers, 0)), peak_bytes),
        f"{max(footprints):,}",
        ratio(max(footprints), peak_bytes),
        f"{statistics.median(wall_seconds):.1f} ({min(wall_seconds):.1f} to {max(wall_seconds):.1f})",
    ]


def ratio(nbytes: int, peak_bytes: int) -> str:
    return f"{nbytes / peak_bytes if peak_bytes else 1:.4f}"


def lifetime(shape: str, index: int, count: int, rng: random.Random) -> tuple[int, int]:
    if shape == "short":
        return index, index + rng.randint(1, 100)
    if shape == "random":
        lower, upper = sorted(rng.sample(range(count), 2))
        return lower, upper
    # A training step: half are activations, freed in reverse order, and half are temporaries.
    if index % 2:
        return index, 2 * count - index
    lower = rng.randrange(2 * count)
    return lower, lower + rng.randint(1, 8)


def speed_rows() -> Iterator[list[str]]:
    for count in (10_000, 100_000):
        for shape in ("short", "step", "random"):
            rng = random.Random(0)
            buffers = [
                Buffer(str(index), *lifetime(shape, index, count, rng), 4096 * int(2 ** rng.uniform(0, 12)))
                for index in range(count)
            ]
            started = time.monotonic()
            offsets = lay_out(buffers, 0)
            seconds = time.monotonic() - started
            check_layout(buffers, offsets)
            quality = ratio(footprint_bytes(buffers, offsets), peak_load_bytes(buffers))
            yield [shape, f"{count:,}", f"{seconds:.2f}", quality]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="without one, the rule's speed is measured")
    parser.add_argument("--seconds", type=float, default=SEARCH_SECONDS)
    parser.add_argument("--seeds", type=int, default=1, help="runs of each file; the worst layout is shown")
    options = parser.parse_args()
    if options.folder is None:
        print(columns([["lifetimes", "buffers", "rule s", "footprint / peak"], *speed_rows()]))
        return
    paths = sorted(options.folder.glob("*.csv"))
    if not paths:
        parser.error(f"{options.folder} holds no CSV file")
    header = ["file", "buffers", "peak load", "rule / peak", "footprint", "footprint / peak", "wall s"]
    print(columns([header, *(file_row(path, options.seconds, options.seeds) for path in paths)]))


if __name__ == "__main__":
    main()
