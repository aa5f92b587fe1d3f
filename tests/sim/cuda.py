"""A stand-in for the part of `torch.cuda` that is written in C++. Torch's own Python runs on top of it."""

import ctypes
import importlib
import os
import sys
import uuid
from types import SimpleNamespace

from tests.sim import native  # isort: skip

import torch

_CUDA = 1
"""Torch's number for the type of device."""
_STATISTICS = "active active_peak freed reserved reserved_peak split retries allowed capacity".split()  # noqa: SIM905
_allocator_settings = ""


def _statistics(device):
    values = (ctypes.c_size_t * len(_STATISTICS))()
    native.statistics(device, values)
    return SimpleNamespace(**dict(zip(_STATISTICS, values, strict=True)))


def _number(stream):
    return stream.device_index * native.STREAMS_EACH + stream.stream_id


def _stream_data(number):
    return number % native.STREAMS_EACH, number // native.STREAMS_EACH, _CUDA


class _CudaStreamBase(torch.Stream):
    def __new__(cls, priority=0, stream_id=0, device_index=0, stream_ptr=0, device_type=0):
        if not device_type:  # As in torch, a null `stream_ptr` does not mean the default stream.
            stream_id, device_index, _ = _stream_data(
                stream_ptr or native.new_stream(native.current_device())
            )
        return super().__new__(cls, stream_id=stream_id, device_index=device_index, device_type=_CUDA)

    @property
    def cuda_stream(self):
        return _number(self) if self.stream_id else 0


class _CudaEventBase:
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        self = super().__new__(cls)
        self._handle, self._timed, self._device = native.new_event(), enable_timing, None
        return self

    def __del__(self, delete=native.delete_event):
        delete(self._handle)

    def record(self, stream):
        if self._device not in (None, stream.device):
            raise RuntimeError("Event device does not match recording stream's device")
        self._device = stream.device
        native.record(self._handle, _number(stream))

    def wait(self, stream):
        native.wait(_number(stream), self._handle)

    def query(self):
        return native.query(self._handle)

    def synchronize(self):
        native.synchronize(self._handle)

    def elapsed_time(self, other):
        if not (self._timed and other._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        start, end = native.seconds(self._handle), native.seconds(other._handle)
        if min(start, end) < 0:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end - start)


class Functions:
    """Each becomes an attribute of `torch._C`."""

    def _cuda_init():
        pass

    def _cuda_getDeviceCount():
        return len(visible_devices())

    def _cuda_getDevice():
        return native.current_device()

    def _cuda_setDevice(device):
        native.set_device(device)

    def _cuda_exchangeDevice(device):
        before = native.current_device()
        native.set_device(before if device < 0 else device)
        return -1 if device < 0 else before

    def _cuda_getCurrentStream(device):
        return _stream_data(native.current_stream(device))

    def _cuda_getCurrentRawStream(device):
        return torch.cuda.current_stream(device).cuda_stream

    def _cuda_getDefaultStream(device):
        return 0, device, _CUDA

    def _cuda_setStream(stream_id, device_index, device_type):
        native.set_stream(device_index * native.STREAMS_EACH + stream_id)

    def _cuda_synchronize():
        native.synchronize_device(native.current_device())

    def _cuda_emptyCache():
        native.empty_cache()

    def _cuda_getMemoryFraction(device):
        return _statistics(device).allowed / _statistics(device).capacity

    def _cuda_setMemoryFraction(fraction, device):
        native.set_allowed(device, int(fraction * _statistics(device).capacity))

    def _cuda_resetPeakMemoryStats(device):
        native.reset_peaks(device)

    def _cuda_getAllocatorBackend():
        return "native"

    def _cuda_memoryStats(device):
        found = _statistics(device)
        active = {"all": {"current": found.active, "peak": found.active_peak, "freed": found.freed}}
        return {
            "active_bytes": active,
            "allocated_bytes": active,
            "inactive_split_bytes": {"all": {"current": found.split}},
            "reserved_bytes": {"all": {"current": found.reserved, "peak": found.reserved_peak}},
            "num_alloc_retries": found.retries,
        }

    def _accelerator_setAllocatorSettings(env):
        native.set_expandable("expandable_segments:True" in env)

    def _set_storage_data_ptr_access_error_msg(storage_ptr, s):
        native.forbid_access(storage_ptr, s.encode())

    def _clear_storage_data_ptr_access_error_msg(storage_ptr):
        native.allow_access(storage_ptr)


class _Error:
    """Like torch's `cudaError`, it is true whatever its value, and equals no integer."""

    def __init__(self, value):
        self._value = value

    def __int__(self):
        return self._value


class Runtime:
    """What `torch.cuda.cudart()` returns."""

    def cudaHostRegister(ptr, size, flags, /):
        return _Error(native.register(ptr, size))

    def cudaHostUnregister(ptr, /):
        return _Error(native.unregister(ptr))

    def cudaGetErrorString(error, /):
        return {2: "out of memory"}.get(error._value, "invalid argument")

    def cudaMemGetInfo(device, /):
        found = _statistics(device)
        return found.capacity - found.reserved, found.capacity


def visible_devices():
    """The physical number of each device, which its UUID and its PCI address follow."""
    return [int(number) for number in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if number]


def _properties(device):
    number = visible_devices()[device]
    return SimpleNamespace(
        name="Simulated GPU",
        major=9,
        minor=0,
        total_memory=_statistics(device).capacity,
        uuid=uuid.UUID(int=number),
        pci_domain_id=0,
        pci_bus_id=0xA0 + number,
        pci_device_id=0,
        multi_processor_count=1,
        clock_rate=1,
        memory_clock_rate=1,
        memory_bus_width=1,
    )


def _patch_storages():
    """A CPU build refuses to make or resize a CUDA storage."""
    base = torch._C.StorageBase

    def new(cls, *args, device=None, **kwargs):
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))
        with torch._C._DisableTorchDispatch(), torch._C._ForceDispatchKeyGuard(*_PLAIN_KEYS):
            return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize(storage, nbytes):
        if storage.device.type != "cuda":
            return base.resize_(storage, nbytes)
        if not storage.resizable():
            raise RuntimeError("Trying to resize storage that is not resizable")
        if not native.resize(storage._cdata, nbytes):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize


_PLAIN_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def install():
    for name, function in vars(Functions).items():
        if callable(function) and (native.allow_access or not name.startswith("_clear")):
            setattr(torch._C, name, function)
    torch._C._has_cuda = True
    torch._C._CudaStreamBase, torch._C._CudaEventBase = _CudaStreamBase, _CudaEventBase
    streams = importlib.reload(torch.cuda.streams)
    cuda = torch.cuda
    cuda.Stream, cuda.ExternalStream, cuda.Event = streams.Stream, streams.ExternalStream, streams.Event
    cuda._exchange_device = Functions._cuda_exchangeDevice
    cuda._maybe_exchange_device = lambda device: cuda._exchange_device(device)  # Dynamo tells the two apart.
    sys.modules["torch._inductor.cudagraph_trees"] = SimpleNamespace(reset_cudagraph_trees=lambda: None)
    cuda._cudart, cuda._get_device_properties, cuda._initialized = Runtime, _properties, True
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    cuda.default_generators = (torch.default_generator,) * native.DEVICES
    _patch_storages()
