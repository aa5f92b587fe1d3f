import pytest

from tierd import numa

GPU = "0000:a1:00.0"


@pytest.mark.parametrize(
    ("nodes", "text", "expected"), [(2, "1\n", 1), (1, "0\n", None), (2, "-1\n", None), (2, "", None)]
)
def test_a_devices_node_matters_only_where_there_are_several(tmp_path, nodes, text, expected):
    for node in range(nodes):
        (tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
    (folder := tmp_path / "sys/bus/pci/devices" / GPU).mkdir(parents=True)
    (folder / "numa_node").write_text(text)
    assert numa.node_of(GPU, tmp_path) == expected
    assert numa.node_of("0000:00:00.0", tmp_path) is None
