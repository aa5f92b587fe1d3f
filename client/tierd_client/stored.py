"""Arrays that were stored with `job.put`."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tierd.errors import SettingError
from tierd_client import manual, private, ranges
from tierd_client.runtime import Runtime
from tierd_client.units import Kind, Unit


class Stored:
    """A copy of an array in a lower tier. It is freed by `free`, or when the handle is dropped."""

    def __init__(self, runtime: Runtime, array: Any) -> None:
        self._runtime = runtime
        source = _as_bytes(array)
        self._shape, self._dtype = tuple(array.shape), array.dtype
        self._bytes: Tensor | None = source.new_empty(0)
        if source.numel():
            with runtime.shield:
                unit = Unit(None, Kind.OTHER, automatic=False)
                name = f"a stored array of shape {self._shape}"
                address = private.first_address(source) // 64 * 64  # It comes back aligned, as new.
                storage, member = ranges.create(runtime, source.nbytes, address, name, unit)
                self._bytes = private.as_bytes(storage)
                member.add_owner(self._bytes)
                ranges.write(runtime, member, 0, source)
        runtime.link.report_soon()

    def prefetch(self) -> None:
        """Start to read it, so that `get` need not wait."""
        stored = self._stored()
        if self._runtime.active:
            with self._runtime.shield, private.unguarded():
                manual.prefetch(self._runtime, stored)

    def get(self) -> Any:
        """A new array of the kind that was stored. The stored copy stays."""
        runtime, stored = self._runtime, self._stored()
        with runtime.shield, private.unguarded():
            if member := runtime.member(stored):
                manual.prefetch(runtime, stored)
                data = private.as_bytes(runtime.residency.take(member))
            else:
                data = stored.clone()
        if isinstance(self._dtype, np.dtype):
            return data.numpy().view(self._dtype).reshape(self._shape)
        return (
            data.view(self._dtype).view(self._shape)
            if data.numel()
            else data.new_empty(self._shape, dtype=self._dtype)
        )

    def free(self) -> None:
        runtime, stored, self._bytes = self._runtime, self._bytes, None
        if stored is not None and runtime.active:
            with runtime.shield:
                if member := runtime.member(stored):
                    runtime.residency.forget(member)
                del stored
                runtime.mover.release_idle(at_once=True)
            runtime.link.report_soon()

    def _stored(self) -> Tensor:
        if self._bytes is None:
            raise SettingError("This array has been freed.")
        return self._bytes


def _as_bytes(array: Any) -> Tensor:
    """The array's bytes in row-major order: its own memory where that is in order already."""
    if isinstance(array, np.ndarray) and not array.dtype.hasobject:
        flat = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with warnings.catch_warnings(action="ignore"):  # That it is read-only: it is only read.
            return torch.from_numpy(flat)
    if isinstance(array, Tensor) and private.plain_storage(array) is not None and array.is_cpu:
        dense = array.data.resolve_conj().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    raise SettingError(
        f"put takes a dense torch tensor on the job's device, or a NumPy array of plain values. "
        f"This {type(array).__name__} is neither."
    )
