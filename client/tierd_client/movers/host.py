"""The host tier: a lease of pinned memory, and copies on the GPU's streams. See Note [Streams]."""

import ctypes
from collections import deque

from tierd import protocol
from tierd.drive import chunks
from tierd.drive.engine import Action
from tierd.drive.extents import Extent
from tierd.errors import DriveError
from tierd.sizes import format_size
from tierd_client.devices.base import Direction, Event
from tierd_client.devices.cuda import CudaDevice
from tierd_client.link import Link
from tierd_client.movers.leases import Lease
from tierd_client.movers.passage import Passage
from tierd_client.movers.pinned import PinnedMapping


class HostTier:
    def __init__(self, device: CudaDevice, link: Link, capacity_bytes: int) -> None:
        self.lease = Lease(link, protocol.HOST, "host memory", capacity_bytes)
        space = self.lease.space
        self.mapping = PinnedMapping(device, capacity_bytes, space.file.fd)
        space.after_reserving, space.before_releasing = self.mapping.add, self.mapping.remove
        self._streams = device.new_streams()
        self._in_flight = {direction: deque[Passage]() for direction in Direction}
        """They keep their extents, and their memory unless the compute streams have waited for them."""

    def allocate(self, nbytes: int) -> Extent:
        self.collect()
        # Python runs ahead, so the tier may be full of copies that are as good as read.
        fetches = self._in_flight[Direction.IN]
        while not self.has_room(nbytes) and any(not passage.memory for passage in fetches):
            self._retire(fetches)
        if not self.has_room(nbytes):
            raise DriveError(f"host memory is full, at {format_size(self.lease.space.used_bytes)}")
        return self.lease.allocate(nbytes)

    def has_room(self, nbytes: int) -> bool:
        return self.lease.may_have(nbytes)

    def start(self, passage: Passage, indices: list[int], after: Event | None, *, on_gpu: bool) -> None:
        """Move the passage's spans with `indices`."""
        spans = [passage.spans[index] for index in indices]
        reads = passage.action is Action.READ
        if on_gpu:
            direction = Direction.IN if reads else Direction.OUT
            ranges = [part for s in spans for part in self.mapping.ranges(s.address, s.offset, s.nbytes)]
            passage.copied = self._streams.copy(direction, ranges, after)
            self._in_flight[direction].append(passage)
        else:
            for span in spans:
                ends = span.address, self.mapping.address + span.offset
                ctypes.memmove(*(ends if reads else ends[::-1]), span.nbytes)
        if passage.wants_digests:
            if passage.copied and not reads:
                passage.copied.synchronize()
            for index, span in zip(indices, spans, strict=True):
                passage.host_digests[index] = chunks.digest(
                    [(self.mapping.address + span.offset, span.nbytes)]
                )

    def collect(self) -> None:
        for passages in self._in_flight.values():
            while passages and passages[0].copied and passages[0].copied.is_reached():
                passages.popleft()

    def close(self) -> None:
        for passages in self._in_flight.values():
            while passages:
                self._retire(passages)
        self.mapping.close()
        self.lease.space.close()

    @staticmethod
    def _retire(passages: deque[Passage]) -> None:
        assert passages[0].copied is not None
        passages[0].copied.synchronize()
        passages.popleft()
