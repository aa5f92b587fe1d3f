"""Memory that evicted tensors left behind, kept for tensors of the same size to land in.

Fresh memory must be faulted in and zeroed, which costs more than the read that fills it. Spares count as
free in the budget, so whoever is about to use that room for anything else sheds them first.
"""

from collections import deque

from torch import UntypedStorage

from tierd_client import private
from tierd_client.devices.base import Device
from tierd_client.units import SMALL_BYTES


class Spares:
    def __init__(self, device: Device) -> None:
        self.nbytes = 0
        self.wanted = False
        """Only while a plan says how much room the step needs."""
        self._device = device
        self._kept: deque[tuple[tuple[int, int], UntypedStorage]] = deque()

    def give(self, storage: UntypedStorage, *, reusable: bool) -> None:
        if self.wanted and reusable and storage.nbytes() >= SMALL_BYTES:
            self._kept.append(((storage.nbytes(), private.address(storage) % 64), storage))
            self.nbytes += storage.nbytes()
        else:
            self._device.release(storage)

    def take(self, nbytes: int, shift: int) -> UntypedStorage | None:
        for index, (shape, storage) in enumerate(self._kept):
            if shape == (nbytes, shift):
                del self._kept[index]
                self.nbytes -= nbytes
                return storage
        return None

    def shed(self, kept_bytes: int) -> None:
        """Release the oldest until at most `kept_bytes` are left."""
        while self._kept and self.nbytes > kept_bytes:
            (nbytes, _), storage = self._kept.popleft()
            self._device.release(storage)
            self.nbytes -= nbytes
