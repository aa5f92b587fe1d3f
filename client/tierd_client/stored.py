"""Arrays that were stored with `job.put`."""

from typing import Any

import numpy as np
from torch import Tensor

from tierd.drive import chunks
from tierd.drive.chunks import Span
from tierd.drive.transfer import Action
from tierd.errors import DriveError, SettingError
from tierd_client import private
from tierd_client.arrays import Arrays, Memory, NumpyArrays, Tensors
from tierd_client.devices.base import Device
from tierd_client.devices.cuda.cupy_arrays import CupyArrays, is_cupy
from tierd_client.movers.homes import NVME, Home
from tierd_client.movers.passage import Passage
from tierd_client.runtime import Runtime
from tierd_client.units import Kind


class Stored:
    """A copy of an array in a lower tier. It is freed by `free`, or when the handle is dropped."""

    def __init__(self, runtime: Runtime, array: Any) -> None:
        self._runtime, self._arrays = runtime, _kind_of(array, runtime.device)
        self._name, self._nbytes = f"a stored array of shape {tuple(array.shape)}", int(array.nbytes)
        self._home: Home | None = None
        self._arriving: tuple[Memory, Passage] | None = None
        self._offset, self._digests = 0, list[int]()
        self._is_freed = False
        source = self._arrays.source(array)
        if not self._nbytes:
            return
        with runtime.shield, private.unguarded():
            self._write(source, None, on_gpu=self._arrays.is_on_gpu)
            runtime.residency.evicted_bytes += self._nbytes
            runtime.stored.add(self)
        runtime.link.report_soon()

    def prefetch(self) -> None:
        """Start to read it, so that `get` need not wait."""
        runtime = self._runtime
        if self._is_freed:
            raise SettingError("This array has been freed.")
        if runtime.active and self._home and not self._arriving:
            with runtime.shield, private.unguarded():
                if self._arrays.is_within_limit:
                    runtime.share.before_fetching()
                    runtime.pacer.make_room(self._nbytes, 0, "A prefetch")
                target = runtime.budget.persist(self._arrays.target, "A prefetch")
                on_gpu = self._arrays.is_on_gpu
                self._arriving = target, self._start(Action.READ, target, self._home, self._offset, on_gpu)

    def get(self) -> Any:
        """A new array of the kind that was stored. The stored copy stays."""
        self.prefetch()
        runtime, home, arriving, self._arriving = self._runtime, self._home, self._arriving, None
        if home is None:
            return self._arrays.target().array
        if arriving is None or not runtime.active:
            data = chunks.memory(self._mapped_address(), self._nbytes)
            return self._arrays.copy_of(np.frombuffer(data, np.uint8))
        with runtime.shield, private.unguarded():
            if error := self._finish(arriving[1]):
                raise DriveError(f"Cannot fetch {self._name}: {error}.")
            if arriving[1].digests != self._digests:
                raise DriveError(f"Cannot fetch {self._name}: its copy on {home.file.name} is corrupt.")
            runtime.residency.fetched_bytes += self._nbytes
        return arriving[0].array

    def free(self) -> None:
        runtime = self._runtime
        with runtime.shield:
            self._drop_prefetch()
            self._home, self._is_freed = None, True
            if runtime.active:
                runtime.mover.release_idle(at_once=True)
                runtime.link.report_soon()

    def _drop_prefetch(self) -> None:
        if self._arriving and self._runtime.active:
            self._finish(self._arriving[1])
        self._arriving = None

    def _mapped_address(self) -> int:
        home = self._home
        assert home is not None and home.window is not None and home.extent is not None
        return home.window.address + self._offset - home.extent.offset

    def _write(self, source: Memory, tier: str | None, *, on_gpu: bool) -> None:
        """If a drive fails it goes elsewhere, until there is nowhere left."""
        mover = self._runtime.mover
        while True:  # It comes back aligned, as new.
            home, (offset,) = mover.place([(source.address // 64 * 64, self._nbytes)], tier)
            passage = self._start(Action.WRITE, source, home, offset, on_gpu)
            if not (error := self._finish(passage)):
                break
            if passage.transfer is None or passage.transfer.failed_file is None:
                raise DriveError(f"Cannot move {self._name}: {error}.")
        mover.window(home)  # Through which it stays readable once the job is closed.
        self._home, self._offset, self._digests = home, offset, passage.digests

    def _start(self, action: Action, memory: Memory, home: Home, offset: int, on_gpu: bool) -> Passage:
        runtime = self._runtime
        fresh = action is Action.READ and runtime.device.is_host
        span = Span(home.file, offset, memory.address, self._nbytes, fresh)
        passage = Passage(action, [span], [memory], [home], digest=runtime.options.verify)
        return runtime.mover.start(passage, memory.ready, on_gpu=on_gpu)

    def _finish(self, passage: Passage) -> DriveError | None:
        self._runtime.residency.wait(passage, (Kind.OTHER, "a stored array"))
        self._runtime.mover.note_failure(passage)
        passage.memory.clear()
        return passage.error


def leave_host(stored: Stored, kept_bytes: int) -> None:
    """Move it to a drive if it lies in host memory above `kept_bytes`. Call it under the shield."""
    stored._drop_prefetch()
    if (home := stored._home) and home.is_in_host_above(kept_bytes):
        stored._write(Memory(home, stored._mapped_address(), None), NVME, on_gpu=False)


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
