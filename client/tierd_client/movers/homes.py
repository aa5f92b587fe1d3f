"""Where copies lie below the device."""

from dataclasses import dataclass

from tierd.drive.extents import Extent
from tierd.drive.file import DriveFile
from tierd_client.devices import pages

HOST, NVME = "host", "nvme"
"""The lower tiers. A plan may also name one drive, as `nvme:K`."""


@dataclass(eq=False)
class Home:
    """Where the copies of `count` storages lie together: an extent, or part of a source."""

    file: DriveFile
    extent: Extent | None
    count: int = 1
    tier: str = NVME
    window: pages.SharedWindow | pages.PrivateWindow | None = None
