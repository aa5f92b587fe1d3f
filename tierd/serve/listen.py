"""Taking the daemon's two addresses."""

import contextlib
import errno
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from tierd.config import Settings
from tierd.errors import DaemonError


@contextlib.contextmanager
def job_socket(path: Path) -> Iterator[socket.socket]:
    """Bind `path` for its owner alone. A lock beside it tells a live socket from a stale one."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(f"{path}.lock", "a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.is_socket():
                path.unlink()
            listener.bind(str(path))
            stack.callback(path.unlink, missing_ok=True)
            os.chmod(path, 0o600)
        except BlockingIOError:
            raise DaemonError(f"A daemon already serves {path}. Stop it, or pass another --socket.") from None
        except OSError as error:
            reason = "a file of that name exists" if error.errno == errno.EADDRINUSE else error.strerror
            raise DaemonError(f"Cannot listen at {path}: {reason or error}. Pass another --socket.") from None
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        yield listener


def http_socket(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.bind else socket.AF_INET
    try:
        return socket.create_server((settings.bind, settings.port), family=family)
    except OSError as error:
        if settings.transient and error.errno == errno.EADDRINUSE:
            return socket.create_server((settings.bind, 0), family=family)
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise DaemonError(
            f"Cannot serve HTTP on {settings.bind} port {settings.port}: {reason}. "
            "Pass another --bind or --port (0 takes a free one)."
        ) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
