"""Giving memory back for a job that takes no next step, such as a notebook's.

Note [Idle jobs]
No other thread can know that the loop's is not inside one of torch's kernels. So that thread does the work
itself: once all threads have slept for a second, it is sent a signal, and Python runs a handler only
between two instructions. Afterwards the call that it slept in goes on. Only the main thread takes handlers,
so a loop on another gives way at its next step.
"""

import contextlib
import logging
import signal
import sys
import threading
import time
from collections.abc import Hashable
from pathlib import Path
from types import FrameType

import psutil

from tierd_client import private, shield
from tierd_client.runtime import Runtime

log = logging.getLogger("tierd")
_SIGNAL = signal.SIGURG
"""Nothing happens by default, so one that comes late does no harm."""
_IDLE_SECONDS, _POLL_SECONDS = 1.0, 0.2
_IDLE_CPU_SHARE = 0.25
_stewards: list["Steward"] = []


class Steward:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._news, self._stop = threading.Event(), threading.Event()
        self._asleep_at: Hashable = None
        runtime.link.on_terms = self._take_terms
        self._thread = threading.Thread(target=self._run, name="tierd-steward", daemon=True)
        self._thread.start()
        _stewards.append(self)
        _swap_handler(signal.SIG_DFL, _on_signal)

    def close(self) -> None:
        self._stop.set()
        self._news.set()
        self._thread.join()
        _stewards.remove(self)
        if not _stewards:
            _swap_handler(_on_signal, signal.SIG_DFL)

    def wake(self, frame: FrameType | None) -> None:
        """On the main thread, which was about to go on in `frame`."""
        runtime, expected, self._asleep_at = self._runtime, self._asleep_at, None
        if expected != _place(frame) or not runtime.active or shield.holds_main_thread():
            return
        with runtime.shield, private.unguarded():
            runtime.scopes.heal()
            if runtime.scopes.top is None and not private.in_backward():
                try:
                    runtime.share.settle(at_rest=True)
                except Exception as error:  # The program has nothing to do with it.
                    log.warning("tierd: the job could not give its memory back: %s", error)

    def _take_terms(self) -> None:
        runtime, terms = self._runtime, self._runtime.link.terms
        runtime.mover.engine.keep_to(terms.job.bandwidth_share if terms.is_bandwidth_rationed else 1.0)
        if runtime.share.must_yield:
            self._news.set()

    def _run(self) -> None:
        runtime = self._runtime
        while self._news.wait() and not self._stop.is_set():
            self._news.clear()
            if self._stop.is_set():
                return
            if runtime.shield.lock.acquire(blocking=False):
                try:
                    if runtime.active:
                        runtime.share.yield_unused()
                finally:
                    runtime.shield.lock.release()
            if runtime.share.must_yield and signal.getsignal(_SIGNAL) is _on_signal:
                self._signal_if_idle()

    def _signal_if_idle(self) -> None:
        runtime, main = self._runtime, threading.main_thread()
        assert main.ident is not None
        uses, began, worked = runtime.roster.clock, time.monotonic(), _worked_seconds()
        while not self._stop.wait(_POLL_SECONDS) and runtime.share.must_yield:
            seconds, loop = time.monotonic() - began, runtime.loop_thread
            is_busy = _worked_seconds() - worked > _IDLE_CPU_SHARE * max(seconds, _IDLE_SECONDS)
            if is_busy or uses != runtime.roster.clock or (loop is not main and loop.is_alive()):
                return
            if seconds >= _IDLE_SECONDS and all(map(_is_asleep, _programs_threads())):
                self._asleep_at = _place(sys._current_frames().get(main.ident))
                signal.pthread_kill(main.ident, _SIGNAL)


def _place(frame: FrameType | None) -> Hashable:
    return frame and (frame.f_code, frame.f_lineno)


def _programs_threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if not thread.name.startswith("tierd-")]


def _worked_seconds() -> float:
    ids = {thread.native_id for thread in _programs_threads()}
    return sum(found.user_time + found.system_time for found in psutil.Process().threads() if found.id in ids)


def _is_asleep(thread: threading.Thread) -> bool:
    """Not runnable, and not waiting for a disk."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes().rpartition(b") ")[2][:1] == b"S"
    return True


def _on_signal(_: int, frame: FrameType | None) -> None:
    for steward in list(_stewards):
        steward.wake(frame)


def _swap_handler(old: "signal._HANDLER", new: "signal._HANDLER") -> None:
    """The program's own handler is left alone."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(_SIGNAL) is old:
        signal.signal(_SIGNAL, new)
