"""The machine's GPUs as NVML lists them. Unlike CUDA, it takes none of their memory."""

import contextlib
import importlib
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gpu:
    id: str
    name: str
    total_bytes: int
    free_bytes: int


class Nvml:
    """Without the library or a driver it finds no GPU."""

    def __init__(self) -> None:
        self._library: Any = None
        with contextlib.suppress(Exception):
            library = importlib.import_module("pynvml")
            library.nvmlInit()
            self._library = library

    def gpus(self) -> list[Gpu]:
        """Those that answer now."""
        nvml, found = self._library, []
        if nvml is None:
            return []
        with contextlib.suppress(nvml.NVMLError):
            for index in range(nvml.nvmlDeviceGetCount()):
                with contextlib.suppress(nvml.NVMLError):
                    handle = nvml.nvmlDeviceGetHandleByIndex(index)
                    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
                    names = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
                    found.append(Gpu(*names, memory.total, memory.free))
        return found

    def id_at(self, pci_address: str) -> str | None:
        if nvml := self._library:
            with contextlib.suppress(nvml.NVMLError):
                return str(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByPciBusId(pci_address)))
        return None
