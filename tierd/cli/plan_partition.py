"""`tierd plan partition`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tierd.cli.plan_input import read_input
from tierd.cli.plan_links import JsonOption
from tierd.plan.partition import Method, place
from tierd.plan.partition.graph import parse_graph
from tierd.sizes import format_size, parse_limit
from tierd.text import columns


def partition(
    path: Annotated[
        Path, typer.Argument(metavar="GRAPH.json", help="A graph file, or - for standard input.")
    ],
    devices: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="How many devices.")],
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="Of each device, or a percentage of the graph's bytes.")
    ],
    method: Annotated[
        Method, typer.Option(case_sensitive=False, help="How to place the nodes.")
    ] = Method.DEFAULT,
    as_json: JsonOption = False,
) -> None:
    """Place a graph on several devices within their memory, and predict its step time."""
    limit, graph = parse_limit(memory, "--memory"), read_input(path, parse_graph)
    found = place(graph, [limit.of(sum(graph.group_bytes))] * devices, method)
    places = [found.group_devices[group] for group in graph.group_of]
    if as_json:
        rows = zip(graph.nodes, places, found.starts, strict=True)
        nodes = {node.id: {"device": device, "start": start} for node, device, start in rows}
        print(
            json.dumps(
                {
                    "format": "tierd-partition",
                    "version": 1,
                    "step_seconds": found.step_seconds,
                    "nodes": nodes,
                }
            )
        )
        return
    table = [("device", "nodes", "memory", "work")]
    for device in range(devices):
        own = [node for node, there in zip(graph.nodes, places, strict=True) if there == device]
        nbytes, seconds = sum(node.bytes for node in own), sum(node.seconds for node in own)
        table.append((str(device), f"{len(own):,}", format_size(nbytes), f"{seconds:.4g} s"))
    print(
        f"Predicted step: {found.step_seconds:.4g} s. One device would take {sum(graph.seconds):.4g} s, "
        f"and no partition less than {graph.least_seconds(devices):.4g} s.\n\n{columns(table)}"
    )
