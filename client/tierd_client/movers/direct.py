"""The mover between memory and the drives, by direct I/O."""

import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from tierd.drive import chunks
from tierd.drive.engine import Engine
from tierd.drive.extents import Extent
from tierd.drive.file import DriveFile
from tierd.errors import DriveError
from tierd.sizes import format_size
from tierd_client.devices import pages
from tierd_client.link import Link
from tierd_client.movers.leases import DriveLease
from tierd_client.movers.sources import Source

log = logging.getLogger("tierd")


@dataclass(eq=False)
class Home:
    """Where the copies of `count` storages lie together: an extent, or part of a source."""

    file: DriveFile
    extent: Extent | None
    count: int = 1
    window: pages.SharedWindow | pages.PrivateWindow | None = None


class DriveMover:
    def __init__(self, link: Link) -> None:
        self.engine = Engine()
        self.leases = [DriveLease(link, drive) for drive in link.drives]
        self.trouble = None if self.leases else "this job has no drive"
        """Why the last tensor that was to leave could not."""
        self._windows = weakref.WeakSet[pages.SharedWindow]()
        self._sources: dict[tuple[str, int], Source | None] = {}

    def place(self, regions: Sequence[tuple[int, int]]) -> tuple[Home, list[int]]:
        """A home for regions of memory (address, bytes), and the offset of each in its file."""
        offsets, nbytes = chunks.lay_out(regions)
        # Each drive takes writes in proportion to its speed.
        usable = [lease for lease in self.leases if lease.failure is None]
        for lease in sorted(usable, key=lambda u: u.space.used_bytes / u.drive.write_bytes_per_second):
            try:
                extent = lease.allocate(nbytes)
            except DriveError as error:
                self.trouble = str(error)
                continue
            return Home(extent.file, extent, len(regions)), [extent.offset + offset for offset in offsets]
        raise DriveError(
            f"Cannot store {format_size(nbytes)}: {self.trouble}. Give the daemon more drive space."
        )

    def is_usable(self, home: Home) -> bool:
        return any(lease.space.file is home.file and lease.failure is None for lease in self.leases)

    def fail(self, file: DriveFile, error: DriveError) -> None:
        """Write no more to the drive of `file`. What it holds can still be read."""
        self.trouble = str(error)
        for lease in self.leases:
            if lease.space.file is file and lease.failure is None:
                lease.failure = str(error)
                log.warning("tierd: %s. Nothing was lost, and this job writes no more to that drive.", error)

    def window(self, home: Home) -> pages.SharedWindow:
        assert home.extent is not None
        if not isinstance(home.window, pages.SharedWindow):
            home.window = pages.SharedWindow(
                home.file.fd, home.extent.offset, home.extent.nbytes, home.extent
            )
            self._windows.add(home.window)
        return home.window

    def home_in_source(self, region: pages.Region, address: int, nbytes: int) -> tuple[Home, int] | None:
        """The home that memory already has, if it is an unchanged mapping of a safetensors file."""
        key = region.path, region.inode
        if (source := self._sources.get(key)) is None or source.has_changed():
            if source:
                self._sources[region.path, -source.fd] = source  # Earlier tensors may still name it.
            source = self._sources[key] = Source.open(region)
        window = pages.PrivateWindow(address, nbytes)
        if source is None or address + nbytes > region.stop or window.was_written():
            return None
        return Home(source, None, window=window), region.offset + address - region.start

    def disk_bytes(self) -> int:
        """The size of the disks under the drives, by which their endurance is rated."""
        return sum(lease.disk_bytes for lease in self.leases)

    def release_idle(self, *, at_once: bool = False) -> None:
        for lease in self.leases:
            lease.release_idle(at_once=at_once)

    def close(self) -> None:
        self.engine.close()
        for window in list(self._windows):
            window.make_private()
        for lease in self.leases:
            lease.space.close()
        self.close_files()

    def close_files(self) -> None:
        for file in (*(lease.space.file for lease in self.leases), *self._sources.values()):
            if file:
                file.close()
