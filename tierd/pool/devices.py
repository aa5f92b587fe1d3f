"""The devices of the pool: the machine's RAM, and each GPU by its UUID."""

from collections.abc import Sequence
from dataclasses import replace

from tierd import machine
from tierd.errors import DaemonError
from tierd.gpu.nvml import Gpu, Nvml
from tierd.gpu.speeds import Speeds
from tierd.protocol import Hello
from tierd.sizes import Limit
from tierd.status import DeviceStatus, JobStatus

CPU = "cpu"


class Devices:
    def __init__(self, share: Limit) -> None:
        self._share, self._nvml = share, Nvml()
        self._told: dict[str, tuple[Gpu, int]] = {}
        """GPUs that only their jobs can see, each with what jobs held of it when one last told."""
        self._speeds: dict[str | None, Speeds] = {}

    @property
    def has_gpus(self) -> bool:
        return bool(self._nvml.gpus())

    def meet(self, hello: Hello, jobs: Sequence[JobStatus]) -> None:
        """Take in what a job says of its device. `jobs` includes it."""
        if hello.device in (CPU, *(gpu.id for gpu in self._nvml.gpus())):
            return
        if not hello.total_bytes:
            raise DaemonError(f"This daemon knows no device {hello.device!r}.")
        gpu = Gpu(hello.device, hello.device_name, hello.total_bytes, hello.free_bytes)
        self._told[gpu.id] = gpu, _used_bytes(gpu.id, jobs)

    def note(self, speeds: Speeds) -> None:
        self._speeds[self._nvml.id_at(speeds.pci_address)] = speeds

    def statuses(self, jobs: Sequence[JobStatus]) -> tuple[DeviceStatus, ...]:
        return tuple(self._status(found, jobs) for found in self._all(jobs))

    def free_bytes(self, device: str, jobs: Sequence[JobStatus]) -> int:
        return next(found.free_bytes for found in self._all(jobs) if found.id == device)

    def _all(self, jobs: Sequence[JobStatus]) -> list[Gpu]:
        ram = machine.memory()
        found = {
            gpu.id: replace(gpu, free_bytes=max(0, gpu.free_bytes + used - _used_bytes(gpu.id, jobs)))
            for gpu, used in self._told.values()
        }
        found |= {gpu.id: gpu for gpu in self._nvml.gpus()}
        return [Gpu(CPU, "CPU", ram.total_bytes, ram.available_bytes), *found.values()]

    def _status(self, found: Gpu, jobs: Sequence[JobStatus]) -> DeviceStatus:
        used, speeds = _used_bytes(found.id, jobs), self._speeds.get(found.id)
        return DeviceStatus(
            id=found.id,
            name=found.name,
            capacity_bytes=min(self._share.of(found.total_bytes), found.total_bytes),
            used_bytes=used,
            unmanaged_bytes=max(0, found.total_bytes - found.free_bytes - used),
            to_host_bytes_per_second=speeds.to_host_bytes_per_second if speeds else None,
            from_host_bytes_per_second=speeds.from_host_bytes_per_second if speeds else None,
            gds=speeds.gds if speeds else (),
        )


def _used_bytes(device: str, jobs: Sequence[JobStatus]) -> int:
    """Jobs in one process each report that whole process."""
    return sum({(job.pid or job.id): job.device_bytes for job in jobs if job.device == device}.values())
