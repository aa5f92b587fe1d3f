"""Arrays that were stored with `job.put`."""

from typing import Any

import numpy as np
from torch import Tensor

from tierd.drive import chunks
from tierd.drive.chunks import Span
from tierd.drive.engine import Action
from tierd.errors import DriveError, SettingError
from tierd_client import private
from tierd_client.arrays import Arrays, Memory, NumpyArrays, Tensors
from tierd_client.devices.base import Device
from tierd_client.devices.cuda.cupy_arrays import CupyArrays, is_cupy
from tierd_client.movers.homes import Home
from tierd_client.movers.passage import Passage
from tierd_client.runtime import Runtime


class Stored:
    """A copy of an array in a lower tier. It is freed by `free`, or when the handle is dropped."""

    def __init__(self, runtime: Runtime, array: Any) -> None:
        self._runtime, self._arrays = runtime, _kind_of(array, runtime.device)
        self._name, self._nbytes = f"a stored array of shape {tuple(array.shape)}", int(array.nbytes)
        self._home: Home | None = None
        self._arriving: tuple[Memory, Passage] | None = None
        self._is_freed = False
        source = self._arrays.source(array)
        if not self._nbytes:
            return
        with runtime.shield, private.unguarded():
            # It comes back aligned, as new.
            self._home, (self._offset,) = runtime.mover.place([(source.address // 64 * 64, self._nbytes)])
            runtime.mover.window(self._home)  # Through which it stays readable once the job is closed.
            self._digests = self._finish(self._start(Action.WRITE, source))
            runtime.residency.evicted_bytes += self._nbytes
        runtime.link.report_soon()

    def prefetch(self) -> None:
        """Start to read it, so that `get` need not wait."""
        runtime = self._runtime
        if self._is_freed:
            raise SettingError("This array has been freed.")
        if runtime.active and self._home and not self._arriving:
            with runtime.shield, private.unguarded():
                if self._arrays.is_within_limit:
                    runtime.pacer.make_room(self._nbytes, 0, "A prefetch")
                target = runtime.budget.persist(self._arrays.target, "A prefetch")
                self._arriving = target, self._start(Action.READ, target)

    def get(self) -> Any:
        """A new array of the kind that was stored. The stored copy stays."""
        self.prefetch()
        runtime, home, arriving, self._arriving = self._runtime, self._home, self._arriving, None
        if home is None:
            return self._arrays.target().array
        if arriving is None or not runtime.active:
            assert home.window is not None and home.extent is not None
            data = chunks.memory(home.window.address + self._offset - home.extent.offset, self._nbytes)
            return self._arrays.copy_of(np.frombuffer(data, np.uint8))
        with runtime.shield, private.unguarded():
            if self._finish(arriving[1]) != self._digests:
                raise DriveError(f"Cannot fetch {self._name}: its copy on {home.file.name} is corrupt.")
            runtime.residency.fetched_bytes += self._nbytes
        return arriving[0].array

    def free(self) -> None:
        runtime = self._runtime
        with runtime.shield:
            if self._arriving and runtime.active:
                runtime.residency.wait(self._arriving[1])
            self._home, self._arriving, self._is_freed = None, None, True
            if runtime.active:
                runtime.mover.release_idle(at_once=True)
                runtime.link.report_soon()

    def _start(self, action: Action, memory: Memory) -> Passage:
        assert self._home is not None
        runtime, on_gpu = self._runtime, self._arrays.is_on_gpu
        fresh = action is Action.READ and runtime.device.is_host
        span = Span(self._home.file, self._offset, memory.address, self._nbytes, fresh)
        passage = Passage(action, [span], [memory], [self._home], digest=runtime.options.verify)
        return runtime.mover.start(passage, memory.ready, on_gpu=on_gpu)

    def _finish(self, passage: Passage) -> list[int]:
        self._runtime.residency.wait(passage)
        passage.memory.clear()
        if passage.error:
            raise DriveError(f"Cannot move {self._name}: {passage.error}.")
        return passage.digests


def _kind_of(array: Any, device: Device) -> Arrays:
    if isinstance(array, np.ndarray) and not array.dtype.hasobject:
        return NumpyArrays(array, device)
    is_dense = isinstance(array, Tensor) and private.plain_storage(array) is not None
    if is_dense and (array.is_cpu or array.device == device.torch_device):
        return Tensors(array, device)
    if is_cupy(array):
        return CupyArrays(array, device)
    raise SettingError(
        f"put takes a dense torch tensor on the CPU or the job's device ({device.torch_device}), a NumPy "
        f"array of plain values, or a CuPy array. This {type(array).__name__} is none of those."
    )
