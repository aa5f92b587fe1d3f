"""A file that the GPU reads and writes itself, through kvikio. It raises wherever it would fall back.

Two layers fall back to ordinary I/O in silence: kvikio's compatibility mode, and cuFile's. Both are turned
off, and a cuFile that keeps its own on is not used, since nothing would show which path the bytes took.
"""

import contextlib
import ctypes
import importlib
import os
from collections.abc import Callable
from typing import Any

from tierd.errors import DriveError

_ALLOW_COMPAT_MODE = 1
"""In cuFile's `CUFileBoolConfigParameter_t`."""


class _Buffer:
    """Unlike a tensor's own interface, this does not count as a write to it."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


class GdsFile:
    def __init__(self, fd: int) -> None:
        kvikio, path = _load(), f"/proc/self/fd/{fd}"
        before = _descriptors_of(fd)
        try:
            with kvikio.defaults.set("compat_mode", kvikio.CompatMode.OFF):
                self._file = kvikio.CuFile(path, "r+")
        except Exception as error:
            raise DriveError(f"cuFile cannot open files on this drive: {_gist(error)}") from None
        self._descriptors = _descriptors_of(fd) - before

    def read(self, address: int, nbytes: int, offset: int) -> None:
        """No stream may still be using the memory."""
        self._move(self._file.raw_read, address, nbytes, offset)

    def write(self, address: int, nbytes: int, offset: int) -> None:
        self._move(self._file.raw_write, address, nbytes, offset)

    def close(self) -> None:
        self._file.close()

    def disown(self) -> None:
        """Let go of the file in a forked child, which must not call cuFile."""
        with open(os.devnull) as nothing:
            for descriptor in self._descriptors:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)

    @staticmethod
    def _move(call: Callable[..., int], address: int, nbytes: int, offset: int) -> None:
        try:
            done = call(_Buffer(address, nbytes), nbytes, offset)
        except Exception as error:
            raise DriveError(f"a GPUDirect Storage transfer failed: {_gist(error)}") from None
        if done != nbytes:
            raise DriveError(f"a GPUDirect Storage transfer moved only {done:,} of {nbytes:,} bytes")


def _load() -> Any:
    try:
        kvikio = importlib.import_module("kvikio")
        importlib.import_module("kvikio.defaults")
        driver = importlib.import_module("kvikio.cufile_driver")
    except ImportError:
        raise DriveError("kvikio is not installed; it comes with tierd's cuda12 and cuda13 extras") from None
    except Exception as error:  # Without a driver it raises other things.
        raise DriveError(f"kvikio does not load: {_gist(error)}") from None

    was_forbidden = _allow_fallback(False)
    try:
        driver.driver_open()
        found = type(driver.properties)()  # The module's own keeps what it read first.
        available, may_fall_back = found.is_gds_available, found.allow_compat_mode
    except Exception as error:
        if was_forbidden:  # The program may have its own use for cuFile.
            _allow_fallback(True)
        raise DriveError(f"the GPUDirect Storage driver (nvidia-fs) does not open: {_gist(error)}") from None
    if not available:
        raise DriveError("the GPUDirect Storage driver (nvidia-fs) is not loaded")
    if may_fall_back:
        raise DriveError('cuFile may fall back unseen; set "allow_compat_mode": false in /etc/cufile.json')
    return kvikio


def _allow_fallback(allow: bool) -> bool:
    """False if cuFile is open already, or is too old to have this call."""
    try:
        return not ctypes.CDLL("libcufile.so.0").cuFileSetParameterBool(_ALLOW_COMPAT_MODE, allow)
    except (OSError, AttributeError):
        return False


def _descriptors_of(fd: int) -> set[int]:
    found = set()
    for other in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.path.sameopenfile(fd, other):
                found.add(other)
    return found


def _gist(error: Exception) -> str:
    """Without the path of kvikio's source file, which comes first."""
    return str(error).strip().rpartition(": ")[2] or type(error).__name__
