"""The partitioner, against a checker that shares no code with it."""

import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import tierd
from tierd.errors import LimitError, SettingError
from tierd.plan.partition import Edge, Graph, Method, Node, place
from tierd.plan.partition.graph import parse_graph


def check(nodes, edges, limits, step_seconds, found):
    """`found` has each node's device and start."""
    ends = {node.id: found[node.id][1] + node.seconds for node in nodes}
    assert step_seconds == pytest.approx(max(ends.values(), default=0))
    for source, target, seconds in edges:
        assert found[target][1] >= ends[source] + seconds * (found[source][0] != found[target][0]) - 1e-9
    for one, other in itertools.combinations(nodes, 2):
        if found[one.id][0] == found[other.id][0]:
            assert found[one.id][1] >= ends[other.id] - 1e-9 or found[other.id][1] >= ends[one.id] - 1e-9
        else:
            assert one.group is None or one.group != other.group
    assert all(sum(n.bytes for n in nodes if found[n.id][0] == d) <= limit for d, limit in enumerate(limits))


@settings(max_examples=60)
@given(st.integers(0, 9), st.integers(1, 3), st.integers(0, 1 << 30))
def test_every_method_is_valid_and_the_default_is_the_fastest_and_fits_whenever_anything_does(
    count, devices, seed
):
    chance = random.Random(seed)
    nodes = [
        Node(str(n), chance.randrange(4), chance.randrange(9), chance.choice([None] * 4 + [*"ab"]))
        for n in range(count)
    ]
    edges = [
        Edge(a.id, b.id, chance.random())
        for a, b in itertools.combinations(nodes, 2)
        if chance.random() < 0.3
    ]
    chance.shuffle(nodes)
    graph, times = Graph(nodes, edges), {}
    limits = [sum(node.bytes for node in nodes) // devices + chance.randrange(5) for _ in range(devices)]
    for method in Method:
        try:
            found = place(graph, limits, method)
        except LimitError:
            continue
        rows = zip(graph.nodes, graph.group_of, found.starts, strict=True)
        check(
            nodes,
            edges,
            limits,
            found.step_seconds,
            {n.id: (found.group_devices[g], at) for n, g, at in rows},
        )
        times[method] = found.step_seconds
    fits = any(
        all(
            sum(n for n, there in zip(graph.group_bytes, way, strict=True) if there == d) <= limits[d]
            for d in range(devices)
        )
        for way in itertools.product(range(devices), repeat=len(graph.group_bytes))
    )
    assert times.get(Method.DEFAULT) == min(times.values(), default=None) and bool(times) == fits


def test_branches_run_side_by_side_and_stages_are_cut_where_little_passes():
    chains = [[Node(f"{chain}{n}", 1, 1) for n in range(6)] for chain in "ab"]
    edges = [Edge(a.id, b.id, 0.1 if b.id == "a4" else 5) for c in chains for a, b in itertools.pairwise(c)]
    for method in (Method.DEFAULT, Method.PARDNN):
        assert place(Graph(chains[0] + chains[1], edges), [8, 8], method).step_seconds == 6
    assert place(Graph(chains[0], edges[:5]), [5, 5], Method.CONTIGUOUS).group_devices == [0] * 4 + [1] * 2


def document(**changes):
    nodes = [
        {"id": "a", "seconds": 0.01, "bytes": 4096, "group": "w"},
        {"id": "b", "seconds": 0.02, "bytes": 1},
    ]
    edges = [{"from": "a", "to": "b", "seconds": 0.001}]
    return json.dumps({"format": "tierd-graph", "version": 1, "nodes": nodes, "edges": edges} | changes)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format": "tierd-trace"}, 'expected "tierd-graph"'),
        ({"edges": [{"from": "a", "to": "c"}]}, r"edges\[0\].to: there is no node 'c'"),
        ({"edges": [{"from": "a", "to": "a"}, {"from": "a", "to": "b"}]}, "cycle through the node 'a'"),
        ({"nodes": [{"id": "a", "seconds": -1}]}, r"nodes\[0\].seconds: expected"),
        ({"nodes": [{"id": "a", "seconds": 1}] * 2}, "named 'a' too"),
    ],
)
def test_a_bad_graph_is_refused_with_its_field(changes, reason):
    with pytest.raises(SettingError, match=reason):
        parse_graph(document(**changes).encode())


def test_the_command_prints_a_partition_or_why_there_is_none(folder):
    (path := folder / "graph.json").write_text(document(), "utf-16")
    found = json.loads(tierd("plan", "partition", path, "--devices=2", "--memory=4KiB", "--json").stdout)
    assert found["step_seconds"] == pytest.approx(0.031) and found["nodes"]["b"]["start"] == pytest.approx(
        0.011
    )
    assert "Predicted step: 0.03 s" in tierd("plan", "partition", path, "--devices=2", "--memory=100%").stdout
    assert (
        "The group 'w' has 4,096 bytes"
        in tierd("plan", "partition", path, "--devices=2", "--memory=3k").stderr
    )
