"""Measuring a drive, through the same path that jobs use."""

import contextlib
import ctypes
import errno
import mmap
import os
import time
from dataclasses import dataclass
from pathlib import Path

from tierd.drive import chunks, disks
from tierd.drive.chunks import Span
from tierd.drive.engine import Engine
from tierd.drive.extents import Space
from tierd.drive.file import BLOCK_BYTES, DriveFile
from tierd.drive.transfer import Action, Transfer
from tierd.errors import DriveError
from tierd.sizes import MIB

_ROUND_BYTES = 16 * MIB
_MOST_BYTES = 256 * MIB
_SECONDS = 0.4


@dataclass(frozen=True)
class Speed:
    read_bytes_per_second: float
    write_bytes_per_second: float
    buffered_reason: str | None = None


def measure(folder: Path, room_bytes: int) -> Speed:
    """Write and read back up to 256 MiB, for at most about 0.4 s each way."""
    nbytes = max(BLOCK_BYTES, min(_ROUND_BYTES, room_bytes - room_bytes % BLOCK_BYTES))
    rounds = max(1, min(_MOST_BYTES, room_bytes) // nbytes)
    with contextlib.ExitStack() as stack:
        buffer = stack.enter_context(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))
        buffer.write(os.urandom(nbytes))  # Some drives and file systems compress.
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        file = stack.enter_context(contextlib.closing(DriveFile(disks.unnamed_file(folder), str(folder))))
        engine = stack.enter_context(contextlib.closing(Engine()))

        def timed(action: Action, most_rounds: int) -> tuple[int, float]:
            start, done = time.perf_counter(), 0
            while done < most_rounds and (not done or time.perf_counter() - start < _SECONDS):
                transfer = engine.submit(Transfer(action, [Span(file, done * nbytes, address, nbytes)]))
                engine.wait(transfer)
                if transfer.error:
                    raise transfer.error
                done += 1
            return done, done * nbytes / (time.perf_counter() - start)

        try:
            Space(file, rounds * nbytes).allocate(rounds * nbytes)
            rounds, write_speed = timed(Action.WRITE, rounds)
            _, read_speed = timed(Action.READ, rounds)
        except DriveError as error:
            raise DriveError(f"Cannot use the drive {folder}: {error}. Choose another folder.") from None
        return Speed(read_speed, write_speed, file.buffered_reason)


def check(folder: Path, file_system: int) -> None:
    """Raise unless a block comes back from the drive as it was written. A full drive is not a failed one."""
    data = os.urandom(BLOCK_BYTES)
    try:
        with (
            contextlib.closing(DriveFile(disks.unnamed_file(folder), str(folder))) as file,
            mmap.mmap(-1, 2 * BLOCK_BYTES, mmap.MAP_PRIVATE) as buffer,
        ):
            if os.fstat(file.fd).st_dev != file_system:
                raise DriveError("its file system is no longer mounted")
            buffer.write(data)
            address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            file.write([chunks.memory(address, BLOCK_BYTES)], 0)
            file.read([chunks.memory(address + BLOCK_BYTES, BLOCK_BYTES)], 0, BLOCK_BYTES)
            if buffer[BLOCK_BYTES:] != data:
                raise DriveError("what was written to it came back changed")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE):
            raise DriveError(f"it cannot be written and read ({error.strerror})") from None
