"""The interface of a device."""

from typing import Protocol

import torch
from torch import Tensor, UntypedStorage


class Event(Protocol):
    """A point in a stream's work."""

    def synchronize(self) -> None:
        """Block the calling thread, which may be any, until the point is reached."""

    def seconds_since(self, earlier: "Event") -> float: ...


class Device(Protocol):
    id: str
    torch_device: torch.device

    def allocate(self, nbytes: int, shift: int = 0) -> UntypedStorage:
        """Memory whose address is `shift` bytes past a multiple of 64."""

    def exchange(self, storage: UntypedStorage, other: UntypedStorage) -> None:
        """Swap the memory behind two storages. Every tensor on them stays valid."""

    def release(self, storage: UntypedStorage) -> None:
        """Free the memory of a storage that no tensor uses."""

    def record(self) -> Event:
        """The point that the compute stream has been given work up to."""

    def copy(self, target: Tensor, source: Tensor, after: Event) -> Event:
        """Copy on a side stream. Both tensors must live until the returned event."""

    def wait(self, event: Event) -> None:
        """Have later work on the compute stream wait for `event`."""

    def used_bytes(self) -> int:
        """What the limit applies to."""

    def peak_bytes(self) -> int:
        """The most that `used_bytes` has been since the device was opened."""

    def reclaim(self) -> None:
        """Give back memory that holds nothing, or only a copy of a file."""

    def set_frugal(self, frugal: bool) -> None:
        """Whether freed memory must leave `used_bytes` at once, even if that costs time."""
