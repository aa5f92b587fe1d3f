"""The partitioner on graph files: `python -m bench.partition [FOLDER]`, and on one of 200,000 nodes.

Each device holds 1.3 times an even share of the bytes. A figure is the step over the lower bound.
"""

import random
import sys
import time
from pathlib import Path

from tierd.errors import LimitError
from tierd.plan.partition import Edge, Graph, Method, Node, place
from tierd.plan.partition.graph import parse_graph
from tierd.text import columns


def _layered(count: int, width: int = 20) -> Graph:
    chance = random.Random(0)
    nodes = [Node(str(n), chance.random() / 1e3, chance.randrange(1 << 20)) for n in range(count)]
    sources = ((n - n % width - chance.randint(1, width), n) for n in range(width, count) for _ in range(2))
    return Graph(nodes, [Edge(str(a), str(b), chance.random() / 1e3) for a, b in sources])


def _ratio(graph: Graph, devices: int, method: Method) -> str:
    try:
        found = place(graph, [int(1.3 * sum(graph.group_bytes) / devices)] * devices, method)
    except LimitError:
        return "no fit"
    return f"{found.step_seconds / graph.least_seconds(devices):.3f}"


def main(folder: str | None = None) -> None:
    paths = sorted(Path(folder).glob("*.json")) if folder else []
    cases = [(path.stem, parse_graph(path.read_bytes()), devices) for path in paths for devices in (2, 4)]
    rows = [("graph", "devices", *Method, "default's seconds")]
    for name, graph, devices in [*cases, ("200,000 nodes", _layered(200_000), 4)]:
        start, ratio = time.perf_counter(), _ratio(graph, devices, Method.DEFAULT)
        seconds = time.perf_counter() - start
        rows.append(
            (name, str(devices), ratio, *(_ratio(graph, devices, m) for m in [*Method][1:]), f"{seconds:.0f}")
        )
    print(columns(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
