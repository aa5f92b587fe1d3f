"""What is behind a storage while it is away: a mapping of its copy on the CPU, and nothing on a GPU."""

from tierd_client.backing.base import Backing
from tierd_client.backing.freed import Freed
from tierd_client.backing.mapped import Mapped
from tierd_client.devices.base import Device
from tierd_client.devices.cpu import CpuDevice
from tierd_client.devices.cuda import CudaDevice
from tierd_client.movers.mover import Mover


def open_backing(device: Device, mover: Mover) -> Backing:
    if isinstance(device, CudaDevice):
        return Freed(device, mover)
    assert isinstance(device, CpuDevice)
    return Mapped(device, mover)
