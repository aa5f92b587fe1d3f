"""One open file on a drive: complete, checked reads and writes, direct where that works."""

import errno
import fcntl
import os
from collections.abc import Callable, Sequence

from tierd import libc
from tierd.drive.meter import Meter

BLOCK_BYTES = max(4096, libc.PAGE_BYTES)
"""Direct I/O needs addresses, offsets and lengths that are multiples of this."""


class DriveFile:
    """Owns a descriptor. `name` says where the file is, in errors."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd = fd
        self.name = name
        self.buffered_reason: str | None = None
        self.written_bytes = 0
        self.meter = Meter()
        try:
            self._set_direct(True)
        except OSError as error:
            self._fall_back(error)

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self.fd, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(self.fd, fcntl.F_SETFL, flags | (os.O_DIRECT if direct else 0))

    def _fall_back(self, error: OSError) -> None:
        self._set_direct(False)
        os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_RANDOM)  # Read-ahead would outlive each read.
        self.buffered_reason = f"the file system refuses O_DIRECT ({error.strerror})"

    def read(self, buffers: Sequence[memoryview], offset: int, needed_bytes: int) -> None:
        """Fill `buffers`. The file may end inside them, but not within `needed_bytes`."""
        self._transfer(os.preadv, buffers, offset, needed_bytes)
        if self.buffered_reason:
            os.posix_fadvise(self.fd, offset, sum(map(len, buffers)), os.POSIX_FADV_DONTNEED)

    def write(self, buffers: Sequence[memoryview], offset: int) -> None:
        nbytes = sum(map(len, buffers))
        self._transfer(os.pwritev, buffers, offset, nbytes)
        if self.buffered_reason:  # Only a flush shows whether it worked, and lets the cache go.
            os.fdatasync(self.fd)
            os.posix_fadvise(self.fd, offset, nbytes, os.POSIX_FADV_DONTNEED)

    def _transfer(
        self, call: Callable[..., int], buffers: Sequence[memoryview], offset: int, needed_bytes: int
    ) -> None:
        done = 0
        while done < needed_bytes:
            direct = self.buffered_reason is None
            start = done - done % BLOCK_BYTES if direct else done
            try:
                reached = start + call(self.fd, _after(buffers, start), offset + start)
            except OSError as error:
                if not direct or error.errno != errno.EINVAL:
                    raise
                self._fall_back(error)
                continue
            if reached <= done:
                raise OSError(errno.EIO, f"only {done:,} of {needed_bytes:,} bytes were transferred")
            done = reached

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


def _after(buffers: Sequence[memoryview], skip_bytes: int) -> list[memoryview]:
    rest = []
    for buffer in buffers:
        if len(buffer) > skip_bytes:
            rest.append(buffer[skip_bytes:])
        skip_bytes = max(0, skip_bytes - len(buffer))
    return rest
