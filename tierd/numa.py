"""Keeping memory near a PCI device, on a machine with several NUMA nodes."""

import contextlib
from pathlib import Path

from tierd import libc


def node_of(pci_address: str, root: Path = Path("/")) -> int | None:
    """None where there is no choice, or the firmware does not say."""
    with contextlib.suppress(OSError, ValueError):
        node = int((root / "sys/bus/pci/devices" / pci_address / "numa_node").read_text())
        if node >= 0 and len(list((root / "sys/devices/system/node").glob("node[0-9]*"))) > 1:
            return node
    return None


def prefer(address: int, nbytes: int, node: int) -> None:
    """The mapping's pages come from `node` while it has any. A refusal costs only speed."""
    with contextlib.suppress(OSError):
        libc.prefer_node(address, nbytes, node)
