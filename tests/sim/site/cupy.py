"""A stand-in for the little of CuPy that tierd uses. The real one links CUDA's runtime into itself."""

import ctypes
import sys
import threading
from types import SimpleNamespace

import numpy as np

if "torch" not in sys.modules:  # In the daemon's child.
    from tests import sim

    sim.install()

import torch

from tests.sim import cuda as _torch_cuda
from tierd_client import private

_current = threading.local()


class Device:
    def __init__(self, device=None):
        self.id = torch.cuda.current_device() if device is None else device
        self.pci_bus_id = f"0000:{0xA0 + _torch_cuda.visible_devices()[self.id]:02X}:00.0"

    def __enter__(self):
        self._before = torch.cuda.current_device()
        torch.cuda.set_device(self.id)
        return self

    def __exit__(self, *_):
        torch.cuda.set_device(self._before)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._stream = torch.cuda.default_stream() if null else torch.cuda.Stream()
        self.ptr = self._stream.cuda_stream

    def __enter__(self):
        _current.stream = self
        return self

    def __exit__(self, *_):
        _current.stream = None


def get_current_stream():
    return getattr(_current, "stream", None) or Stream(null=True)


def _on_own_stream():
    return torch.cuda.stream(get_current_stream()._stream)


class ndarray:
    def __init__(self, tensor):
        self._tensor, self.shape, self.nbytes = tensor, tuple(tensor.shape), tensor.nbytes
        self.dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
        self.device, self.data = Device(tensor.device.index), SimpleNamespace(ptr=tensor.data_ptr())

    def __mul__(self, factor):
        with _on_own_stream():
            return ndarray(self._tensor * factor)

    @property
    def T(self):
        return ndarray(self._tensor.T)

    def get(self):
        with _on_own_stream():
            return self._tensor.cpu().numpy()


def asarray(a, *, blocking=False):
    with _on_own_stream():
        return ndarray(torch.tensor(a).cuda())


def ascontiguousarray(a):
    with _on_own_stream():
        return ndarray(a._tensor.contiguous())


def empty(shape, dtype=float):
    with _on_own_stream():
        return ndarray(torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device="cuda"))


def alloc(size):
    memory = torch.empty(size, dtype=torch.uint8, device="cuda")
    return SimpleNamespace(ptr=memory.data_ptr(), mem=memory)


def alloc_pinned_memory(size):
    memory = ctypes.create_string_buffer(size)
    return SimpleNamespace(ptr=ctypes.addressof(memory), mem=memory)


def memcpy(dst, src, size, kind):
    gpu, host = torch.device("cuda", torch.cuda.current_device()), torch.device("cpu")
    places = (gpu, host) if kind == cuda.runtime.memcpyHostToDevice else (host, gpu)
    private.bytes_at(dst, size, places[0]).copy_(private.bytes_at(src, size, places[1]))


def getDeviceCount():
    return torch.cuda.device_count()


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=get_current_stream,
    alloc=alloc,
    alloc_pinned_memory=alloc_pinned_memory,
    runtime=SimpleNamespace(
        memcpy=memcpy, getDeviceCount=getDeviceCount, memcpyHostToDevice=1, memcpyDeviceToHost=2
    ),
)
