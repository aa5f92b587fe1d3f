"""The simulated GPU notices what a real one would punish, and its stand-ins look like the real things."""

import ast
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import MIB, output_of

pytestmark = pytest.mark.on("sim")


@pytest.fixture
def machine():
    from tests.sim import machine, native

    native.seed(0, 0.0)
    return machine


@pytest.fixture
def pinned():
    host, runtime = torch.from_numpy(np.ones(1024, np.float32)), torch.cuda.cudart()
    assert int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)) == 0
    yield host
    torch.cuda.synchronize()
    runtime.cudaHostUnregister(host.data_ptr())


def test_a_copy_that_nothing_waits_for_leaves_poison_and_is_reported(machine, pinned):
    tensor, side = torch.empty(1024, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        tensor.copy_(pinned, non_blocking=True)
    assert tensor.isnan().all() and "a copy on stream" in machine.faults()
    torch.cuda.current_stream().wait_stream(side)
    assert tensor.eq(1).all()


def test_a_block_that_is_reused_under_a_copy_spoils_it(machine, pinned):
    tensor = torch.zeros(1024, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        pinned.copy_(tensor, non_blocking=True)
    del tensor
    torch.full((1024,), 5.0, device="cuda")
    torch.cuda.synchronize()
    assert pinned.eq(5).all() and "may still read" in machine.faults()


def test_memory_is_bounded_and_a_freed_storage_cannot_be_read(machine):
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(4097 * MIB, dtype=torch.uint8, device="cuda")
    tensor = torch.ones(9, device="cuda")
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor.sum()
    assert "has no memory" in machine.faults()


def test_a_failed_registration_fails_the_threads_next_kernel(pinned):
    assert int(torch.cuda.cudart().cudaHostRegister(pinned.data_ptr(), 64, 0)) != 0
    with pytest.raises(RuntimeError, match="left pending"):
        torch.ones(1, device="cuda")


def declared(body):
    """The parameters' names of each function in part of torch's stub file."""
    functions = (node for node in body if isinstance(node, ast.FunctionDef))
    return {node.name: [argument.arg for argument in node.args.args] for node in functions}


def test_the_stand_in_for_torch_cuda_has_the_signatures_that_torch_declares():
    from tests.sim import cuda

    stubs = ast.parse((Path(torch.__file__).parent / "_C/__init__.pyi").read_text()).body
    classes = {node.name: node.body for node in stubs if isinstance(node, ast.ClassDef)}
    pairs = [
        (cuda.Functions, stubs),
        *((c, classes[c.__name__]) for c in (cuda._CudaStreamBase, cuda._CudaEventBase)),
    ]
    compared = 0
    for stand_in, body in pairs:
        real = declared(body)
        for name, _ in inspect.getmembers(stand_in, inspect.isfunction):
            if name != "__del__" and (stand_in is not cuda.Functions or hasattr(torch._C, name)):
                own = list(inspect.signature(getattr(stand_in, name)).parameters)
                # Torch's Python passes `device_type` to a stream, and its stub file leaves that out.
                assert own == real[name] + ["device_type"] * (stand_in is cuda._CudaStreamBase), name
                compared += 1
    assert compared > 20


def test_the_stand_in_for_cupy_has_only_what_cupy_has():
    import cupy

    functions = {"asarray": ["a", "blocking"], "ascontiguousarray": ["a"], "empty": ["shape", "dtype"]}
    names = [f"cuda.{name}" for name in vars(cupy.cuda)] + [
        f"cuda.runtime.{n}" for n in vars(cupy.cuda.runtime)
    ]
    names += [
        "cuda.Device.pci_bus_id",
        "cuda.Device.id",
        "cuda.MemoryPointer.ptr",
        "cuda.PinnedMemoryPointer.ptr",
    ]
    names += [f"ndarray.{name}" for name in vars(cupy.empty(1)) if not name.startswith("_")]
    source = """
        import cupy, inspect, json, operator, sys
        operator.attrgetter(*json.loads(sys.argv[1]))(cupy)
        print(json.dumps({n: list(inspect.signature(getattr(cupy, n)).parameters) for n in sys.argv[2:]}))
    """
    real = json.loads(output_of(source, json.dumps(names), *functions))
    for name, parameters in functions.items():
        assert list(inspect.signature(getattr(cupy, name)).parameters) == parameters
        assert [parameter for parameter in real[name] if parameter in parameters] == parameters
