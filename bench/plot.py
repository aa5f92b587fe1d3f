"""Step time against peak memory, from a run of `bench.training`: `plot COMPARISON PICTURE`."""

import json
import statistics
import sys

from matplotlib.figure import Figure

from bench.side import RESULTS, step_seconds
from tierd.sizes import GIB

COLOURS = {"tierd": "#0072b2", "DeepSpeed": "#d55e00"}


def main(comparison: str, picture: str) -> None:
    figure = Figure(figsize=(8, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for number, (name, runs) in enumerate(json.loads((RESULTS / f"{comparison}.json").read_text()).items()):
        times, peak = [step_seconds(run) for run in runs], max(run["peak_bytes"] for run in runs) / GIB
        middle, colour = statistics.median(times), COLOURS.get(name.replace(",", " ").split()[0], "#555555")
        axes.errorbar(peak, middle, [[middle - min(times)], [max(times) - middle]], fmt="o", color=colour)
        offset = 6, -13 if number % 2 else 6
        axes.annotate(name, (peak, middle), offset, textcoords="offset points", color=colour, fontsize=9)
    axes.set(xlabel="peak memory, GiB", ylabel="step, seconds", title=comparison)
    axes.set(xlim=(0, 1.3 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
