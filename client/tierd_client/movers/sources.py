"""Safetensors files from which unchanged weights are read in place."""

import os

from tierd.drive.file import DriveFile
from tierd_client.devices.pages import Region


class Source(DriveFile):
    def __init__(self, fd: int, path: str) -> None:
        super().__init__(fd, f"the file {path}")
        self._stamp = self._stat()

    @staticmethod
    def open(region: Region) -> "Source | None":
        """The file behind `region`, if it is still there and is a safetensors file."""
        try:
            fd = os.open(region.path, os.O_RDONLY | os.O_CLOEXEC)
        except OSError:
            return None
        found, head = os.fstat(fd), os.pread(fd, 9, 0)
        is_safetensors = head[8:] == b"{" and int.from_bytes(head[:8], "little") < found.st_size
        if found.st_ino == region.inode and is_safetensors:
            return Source(fd, region.path)
        os.close(fd)
        return None

    def _stat(self) -> tuple[int, int]:
        found = os.fstat(self.fd)
        return found.st_size, found.st_mtime_ns

    def has_changed(self) -> bool:
        return self._stat() != self._stamp
