"""The devices of the pool: the machine's RAM, and each GPU by its UUID."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from tierd import machine
from tierd.errors import DaemonError
from tierd.gpu.nvml import Gpu, Nvml
from tierd.gpu.speeds import Speeds
from tierd.pool.accounts import Account
from tierd.protocol import Hello
from tierd.sizes import Limit
from tierd.status import DeviceStatus

CPU = "cpu"
USABLE_SHARE = 0.95
"""Of the memory that other processes leave. The rest is for them to grow into."""
_SAMPLES = 13
"""A job's reports trail its memory, so a single sample of what is used outside can be far off."""


class Devices:
    def __init__(self, share: Limit, accounts: Sequence[Account]) -> None:
        self._share, self._accounts, self._nvml = share, accounts, Nvml()
        self._told: dict[str, tuple[Gpu, int]] = {}
        """GPUs that only their jobs can see, each with what jobs held of it when one last told."""
        self._speeds: dict[str | None, Speeds] = {}
        self._outside: dict[str, deque[int]] = {}

    @property
    def has_gpus(self) -> bool:
        return bool(self._nvml.gpus())

    def check(self, hello: Hello) -> None:
        if not hello.total_bytes and not self._sees(hello.device):
            raise DaemonError(f"This daemon knows no device {hello.device!r}.")

    def meet(self, hello: Hello) -> DeviceStatus:
        """Take in what a job says of its device, once it has an account."""
        if not self._sees(hello.device):
            gpu = Gpu(hello.device, hello.device_name, hello.total_bytes, hello.free_bytes)
            self._told[gpu.id] = gpu, self._used_bytes(gpu.id)
        self._outside.pop(hello.device, None)  # Until now, this job was part of that.
        self.sample()
        return next(found for found in self.statuses() if found.id == hello.device)

    def forget(self, device: str) -> None:
        """Its last job has left."""
        self._told.pop(device, None)
        self._outside.pop(device, None)

    def note(self, speeds: Speeds) -> None:
        self._speeds[self._nvml.id_at(speeds.pci_address)] = speeds

    def sample(self) -> None:
        for found in self._all():
            self._outside.setdefault(found.id, deque(maxlen=_SAMPLES)).append(self._unmanaged_bytes(found))

    def statuses(self) -> tuple[DeviceStatus, ...]:
        return tuple(map(self._status, self._all()))

    def _sees(self, device: str) -> bool:
        return device in (CPU, *(gpu.id for gpu in self._nvml.gpus()))

    def _all(self) -> list[Gpu]:
        ram = machine.memory()
        found = {
            gpu.id: replace(gpu, free_bytes=max(0, gpu.free_bytes + used - self._used_bytes(gpu.id)))
            for gpu, used in self._told.values()
        }
        found |= {gpu.id: gpu for gpu in self._nvml.gpus()}
        return [Gpu(CPU, "CPU", ram.total_bytes, ram.available_bytes), *found.values()]

    def _status(self, found: Gpu) -> DeviceStatus:
        speeds, unmanaged = self._speeds.get(found.id), self._unmanaged_bytes(found)
        capacity = min(self._share.of(found.total_bytes), found.total_bytes)
        outside = statistics.median_low(self._outside.get(found.id) or [unmanaged])
        return DeviceStatus(
            id=found.id,
            name=found.name,
            capacity_bytes=capacity,
            used_bytes=self._used_bytes(found.id),
            unmanaged_bytes=unmanaged,
            available_bytes=max(0, min(capacity, int(USABLE_SHARE * (found.total_bytes - outside)))),
            to_host_bytes_per_second=speeds.to_host_bytes_per_second if speeds else None,
            from_host_bytes_per_second=speeds.from_host_bytes_per_second if speeds else None,
            gds=speeds.gds if speeds else (),
        )

    def _unmanaged_bytes(self, found: Gpu) -> int:
        return max(0, found.total_bytes - found.free_bytes - self._used_bytes(found.id))

    def _used_bytes(self, device: str) -> int:
        """Jobs in one process each report that whole process."""
        here = (account for account in self._accounts if account.hello.device == device)
        return sum({account.process: account.figures.device_bytes for account in here}.values())
