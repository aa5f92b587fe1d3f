"""The open jobs of this process, and what becomes of them at a fork and at exit."""

import atexit
import os
import secrets
from collections.abc import Callable

from tierd_client.devices import pages
from tierd_client.hooks import ops
from tierd_client.runtime import Runtime

_NONCE = secrets.token_hex(8)
OPEN: dict[Runtime, Callable[[], None]] = {}
"""Each with the call that closes its job."""
_paused: list[Runtime] = []


def token() -> str:
    """Tells the daemon which jobs are in one process, which it cannot see across PID namespaces."""
    return f"{_NONCE}-{os.getpid()}"


def siblings(runtime: Runtime) -> list[Runtime]:
    """The other jobs under the same limit. Safe on any thread."""
    return [other for other in list(OPEN) if other is not runtime and other.device.id == runtime.device.id]


def _before_fork() -> None:
    # Older kernels deliver a direct read that is in flight to the child's copy of a page.
    for runtime in list(OPEN):
        runtime.mover.engine.pause()
        _paused.append(runtime)


def _in_parent() -> None:
    while _paused:
        _paused.pop().mover.engine.resume()


def _in_child() -> None:
    """A child must not keep its parent's socket or leases alive, nor close them at exit."""
    if OPEN:
        for window in pages.live_windows():
            if isinstance(window, pages.SharedWindow):
                window.seal()
    for runtime in OPEN:
        runtime.active = False
        runtime.shield.reset()
        ops.stop(runtime)
        runtime.link.close_socket()
        runtime.mover.disown()
    OPEN.clear()
    _paused.clear()


def _at_exit() -> None:
    for close in list(OPEN.values()):
        close()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
atexit.register(_at_exit)
