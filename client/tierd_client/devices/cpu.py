"""The CPU as a device: its memory is the process's resident set, and its streams are the caller."""

import mmap
import time
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from tierd import libc
from tierd.sizes import MIB
from tierd_client import private
from tierd_client.devices import pages
from tierd_client.devices.base import Event
from tierd_client.devices.heap import Heap


@dataclass(frozen=True, slots=True)
class CpuEvent:
    seconds: float

    def synchronize(self) -> None:
        """Work on the CPU is over by the time that it is recorded."""

    def seconds_since(self, earlier: Event) -> float:
        assert isinstance(earlier, CpuEvent)
        return self.seconds - earlier.seconds


class CpuDevice:
    id = "cpu"
    torch_device = torch.device("cpu")

    def __init__(self) -> None:
        self._earlier_peak = pages.resident_peak_bytes()
        self._seen_peak = 0
        self._heap = Heap()

    def allocate(self, nbytes: int, shift: int = 0) -> UntypedStorage:
        storage = UntypedStorage(nbytes + shift, device="cpu")
        # Huge pages save faults. In the heap the advice would outlast the block, and bloat its successors.
        if nbytes >= 4 * MIB and storage.data_ptr() > libc.heap_end():
            libc.advise(storage.data_ptr(), nbytes, mmap.MADV_HUGEPAGE)
        return storage[shift:] if shift else storage

    def exchange(self, storage: UntypedStorage, other: UntypedStorage) -> None:
        private.swap_memory(storage, other)

    def release(self, storage: UntypedStorage) -> None:
        if storage.resizable():  # glibc would keep the pages of a block that came from its heap.
            libc.advise(storage.data_ptr(), storage.nbytes(), mmap.MADV_DONTNEED)
        private.swap_memory(storage, UntypedStorage(0, device="cpu"))

    def record(self) -> Event:
        return CpuEvent(time.perf_counter())

    def copy(self, target: Tensor, source: Tensor, after: Event) -> Event:
        after.synchronize()
        target.copy_(source)
        return self.record()

    def wait(self, event: Event) -> None:
        event.synchronize()

    def used_bytes(self) -> int:
        used = pages.resident_bytes()[0]
        if used > self._seen_peak:
            self._seen_peak = used
        return used

    def peak_bytes(self) -> int:
        # The kernel's mark is exact, but only tells of this job once it has passed the earlier one.
        mark = pages.resident_peak_bytes()
        self._earlier_peak = min(self._earlier_peak, mark)
        self._seen_peak = max(self.used_bytes(), self._seen_peak, mark if mark > self._earlier_peak else 0)
        return self._seen_peak

    def reclaim(self) -> None:
        self._heap.trim()
        pages.trim_files()

    def set_frugal(self, frugal: bool) -> None:
        (self._heap.tighten if frugal else self._heap.relax)()
