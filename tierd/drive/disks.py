"""Which folders can serve as drives, and unnamed files in them."""

import errno
import os
import tempfile
from pathlib import Path

import platformdirs
import psutil

from tierd.errors import DriveError

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs", "hugetlbfs"}
_NETWORK = {"9p", "afs", "beegfs", "ceph", "cifs", "fuse", "glusterfs", "gpfs", "lustre", "nfs", "nfs4"}
_NETWORK |= {"panfs", "smb3", "smbfs", "virtiofs", "wekafs"}


def file_system(folder: Path) -> str:
    """The type of the file system that holds `folder`, which need not exist."""
    folder = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # Of two mounts at one point, the later hides the earlier.
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else "unknown"


def is_remote(kind: str) -> bool:
    return kind.split(".")[0] in _NETWORK


def unnamed_file(folder: Path) -> int:
    """A new file that no path leads to, so the kernel frees it with its last descriptor."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_CLOEXEC, 0o600)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
            raise
    fd, name = tempfile.mkstemp(prefix=".tierd-", dir=folder)
    os.unlink(name)
    return fd


def check_drive(folder: Path) -> None:
    """Make `folder` if need be, and raise unless it can serve as a drive."""
    if (kind := file_system(folder)) in _IN_MEMORY:
        raise DriveError(
            f"The drive {folder} is on {kind}, which is RAM, so evicting to it would free nothing. "
            "Choose a folder on a local disk."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.close(unnamed_file(folder))
    except OSError as error:
        reason = "it is not a folder" if error.errno == errno.EEXIST else error.strerror
        raise DriveError(
            f"Cannot write to the drive {folder}: {reason}. Choose a writable folder on a local disk."
        ) from None


def pick_drive() -> Path:
    """The first local disk among `$SLURM_TMPDIR`, `$TMPDIR` and the user's cache folder."""
    named = [Path(os.environ[name]) for name in ("SLURM_TMPDIR", "TMPDIR") if os.environ.get(name)]
    passed_over = []
    for folder in (*named, platformdirs.user_cache_path("tierd")):
        kind = file_system(folder)
        if kind in _IN_MEMORY or is_remote(kind):
            passed_over.append(f"{folder} is on {kind}")
            continue
        try:
            check_drive(folder)
        except DriveError:
            passed_over.append(f"{folder} is not writable")
        else:
            return folder.resolve()
    raise DriveError(
        f"Found no local disk for tensors: {'; '.join(passed_over)}. "
        "Name one with drives=[...] or `tierd serve --drive DIR`."
    )
