"""A thread for what happens to memory between hooks: scratch peaks, and pages read through windows."""

import threading

from tierd.sizes import MIB
from tierd_client.devices import pages
from tierd_client.runtime import Runtime

_RECORDING_SECONDS, _STREAMING_SECONDS, _IDLE_SECONDS = 0.002, 0.004, 0.05
_NEAR_BYTES = 128 * MIB


class Monitor:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tierd-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        runtime, seconds, file_bytes = self._runtime, _IDLE_SECONDS, 0
        while not self._stop.wait(seconds):
            if runtime.device.used_bytes() > runtime.budget.ceiling_bytes - _NEAR_BYTES:
                pages.trim_files()
            # Each look takes a core from the kernels, and a planned pass reads through no window.
            before, file_bytes = file_bytes, pages.resident_bytes()[1]
            is_calm = runtime.pacer.is_vouched_for and runtime.is_in_pass() and file_bytes == before
            seconds = _STREAMING_SECONDS if pages.has_windows() and not is_calm else _IDLE_SECONDS
            if recorder := runtime.pacer.recorder:
                seconds = _RECORDING_SECONDS
                if runtime.shield.lock.acquire(blocking=False):  # Else the books are being changed.
                    try:
                        recorder.sample()
                    finally:
                        runtime.shield.lock.release()
