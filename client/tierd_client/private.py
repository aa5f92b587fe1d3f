"""Every use of torch's private parts. `check` names those that the installed version lacks."""

import contextlib
import functools
import importlib
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.utils._device
from torch import Tensor, UntypedStorage

from tierd.errors import TierdError

_C: Any = torch._C
NEEDED = (
    "_C._data_address",
    "_lazy_clone",
    "_has_compatible_shallow_copy_type",
    "_is_functional_tensor",
    "_C._is_cow_tensor",
    "_C._storage_Use_Count",
    "_C._current_graph_task_id",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._autograd._push_saved_tensors_default_hooks",
    "_C._autograd._pop_saved_tensors_default_hooks",
    "_C._autograd._saved_tensors_hooks_is_enabled",
    "_C._nn._parse_to",
    "_C._parse_dispatch_key",
    "_C._dispatch_has_backend_fallback",
    "_C._dispatch_tls_set_dispatch_key_included",
    "_C._ExcludeDispatchKeyGuard",
    "_C.DisableTorchFunctionSubclass",
    "_C._DisableAutocast",
    "_C._DisableFuncTorch",
    "nn.utils.clip_grad._clip_grads_with_norm_",
    "utils._foreach_utils._foreach_supported_types",
    "optim.Optimizer.profile_hook_step",
    "utils._pytree.tree_leaves",
    "autograd.Variable._execution_engine.queue_callback",
    "_C.TensorBase.numpy",
)
NEEDED_ON = {
    "cpu": ("UntypedStorage._swap_data_ptr_",),
    "cuda": (
        "_C._construct_storage_from_data_pointer",
        "_C._accelerator_setAllocatorSettings",
        "ops.aten._reshape_alias",
        "utils._device._device_constructors",
    ),
}
CONVERTING = (torch.nn.Module, "_apply")
"""The method that `Module.to` and its like end in, for each module."""
CLIPPING = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
"""The function that `clip_grad_norm_` ends in, however it was imported."""


def check(device_type: str) -> None:
    missing = []
    for name in (*NEEDED, *NEEDED_ON[device_type]):
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            missing.append(f"torch.{name}")
    if missing:
        raise TierdError(
            f"tierd needs {', '.join(missing)}, which torch {torch.__version__} lacks. Install torch 2.13."
        )


# Storages


def unguarded() -> AbstractContextManager[None]:
    """Inside, no subclass's `__torch_function__` runs."""
    context: AbstractContextManager[None] = _C.DisableTorchFunctionSubclass()
    return context


def plain_storage(tensor: Tensor) -> UntypedStorage | None:
    """The storage of a dense tensor; None for sparse tensors, wrappers and the like."""
    with _C.DisableTorchFunctionSubclass():
        if (
            tensor.layout is not torch.strided
            or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
            or tensor.is_nested
            or tensor.is_quantized
            or _C._functorch.is_functorch_wrapped_tensor(tensor)
            or torch._is_functional_tensor(tensor)
        ):
            return None
        return tensor.untyped_storage()


def tensor_count(storage: UntypedStorage) -> int:
    """How many tensors use `storage`. Its one Python object does not count."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def python_references(ref: Callable[[], UntypedStorage | None]) -> int:
    """How many references Python code holds to the storage's object. Torch's own is not one."""
    return sys.getrefcount(ref()) - _resting_references()


@functools.cache
def _resting_references() -> int:
    tensor = torch.empty(1, device="cpu")
    ref = weakref.ref(tensor.untyped_storage())
    return sys.getrefcount(ref())


def is_shared(storage: UntypedStorage) -> bool:
    """With other processes. Torch says so of every CUDA storage."""
    return storage.device.type == "cpu" and storage.is_shared()


def bytes_at(address: int, nbytes: int, device: torch.device) -> Tensor:
    """A tensor that does not own its memory, and that no storage counts as an alias."""
    return as_bytes(_C._construct_storage_from_data_pointer(address, device, nbytes))


def without_memory(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Every other way to a shape checks it against the storage, or grows that."""
    view: Tensor = torch.ops.aten._reshape_alias(
        torch.empty(0, dtype=dtype, device=device), shape, _strides(shape)
    )
    return view.data


def can_forbid_access() -> bool:
    """Torch 2.11 can forbid it, but never allow it again."""
    return hasattr(_C, "_clear_storage_data_ptr_access_error_msg")


def forbid_access(storage: UntypedStorage, message: str) -> None:
    """From now on, asking for a CUDA storage's address raises `message`, in C++ too."""
    if can_forbid_access():
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def allow_access(storage: UntypedStorage) -> None:
    if can_forbid_access():
        _C._clear_storage_data_ptr_access_error_msg(storage._cdata)


def set_allocator_settings(settings: str) -> None:
    _C._accelerator_setAllocatorSettings(settings)


def as_bytes(storage: UntypedStorage) -> Tensor:
    with _C._ExcludeDispatchKeyGuard(Interposer.keys):  # The way through Python costs far more than the ops.
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def as_tensor(storage: UntypedStorage, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Not a view, which would keep a second tensor on the storage."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, _strides(shape))


def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def address(storage: UntypedStorage) -> int:
    """Unlike `data_ptr`, this does not count as a write."""
    return int(_C._data_address(as_bytes(storage)))


def first_address(tensor: Tensor) -> int:
    return address(tensor.untyped_storage()) + int(tensor.storage_offset()) * tensor.itemsize


def swap_memory(storage: UntypedStorage, other: UntypedStorage) -> None:
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]


def mark_unwritten(storage: UntypedStorage) -> bool:
    """Set the copy-on-write flag, which any write clears. False if the storage refuses it."""
    if not storage.resizable():  # Not torch's own memory, or NumPy can write to it unseen.
        return False
    try:
        torch._lazy_clone(as_bytes(storage))
    except RuntimeError:
        return False
    return True


def clear_mark(storage: UntypedStorage) -> None:
    """Call it before `resize_`, which would drop the memory but leave the flag half set."""
    storage.data_ptr()


def forbid_resizing(storage: UntypedStorage) -> None:
    """A side effect of showing it to NumPy, for which torch has no call of its own."""
    _C.TensorBase.numpy(as_bytes(storage))


def is_unwritten(storage: UntypedStorage) -> bool:
    return bool(_C._is_cow_tensor(as_bytes(storage)))


# Tensors, modules and optimizers

SHALLOW_COPY_CHECK = torch._has_compatible_shallow_copy_type


def version(tensor: Tensor) -> int:
    return tensor._version


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def twin_on_host(tensor: Tensor, copy: UntypedStorage) -> Tensor:
    """`tensor` on a copy of its storage in host memory. It is saved as if it were on `tensor`'s device."""
    _register_tagger()
    copy._tierd_location = str(tensor.device)  # type: ignore[attr-defined]
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    twin.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
    _C._set_conj(twin, tensor.is_conj())
    _C._set_neg(twin, tensor.is_neg())
    twin = Tensor._make_subclass(type(tensor), twin, tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin


@functools.cache
def _register_tagger() -> None:
    torch.serialization.register_package(1, lambda s: getattr(s, "_tierd_location", None), lambda *_: None)


@functools.cache
def past_overrides(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions without its own check for `__torch_function__`. Later ones remain."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    twin = types.FunctionType(
        function.__code__, function.__globals__ | checks, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def remember_constructors() -> None:
    """`with torch.device(...)` lists torch's constructors once. Call this before any of them is wrapped."""
    torch.utils._device._device_constructors()


def convert(module: torch.nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    module._apply(function)


def converts_nothing(tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `tensor.to(*args, **kwargs)` returns `tensor` itself."""
    try:
        device, dtype, _, memory_format = _C._nn._parse_to(*args, **kwargs)
    except (TypeError, RuntimeError):  # `copy=`, or an error that `to` will raise itself.
        return False
    if device is not None and device.type == tensor.device.type != "cpu" and device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    return (
        device in (None, tensor.device)
        and dtype in (None, tensor.dtype)
        and memory_format in (None, torch.preserve_format)
    )


def allow_foreach(guard: type, original: type) -> None:
    """Have `guard` get the same kernels as `original`: torch chooses them by a tensor's exact type."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        supported = importlib.import_module(name)._foreach_supported_types
        if original in supported:
            supported.append(guard)


def tensors_within(value: Any) -> Iterator[Tensor]:
    """In nested containers and modules."""
    for leaf in torch.utils._pytree.tree_leaves(value):
        if isinstance(leaf, torch.nn.Module):
            yield from (*leaf.parameters(), *leaf.buffers())
        elif isinstance(leaf, Tensor):
            yield leaf


STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def own_parameters(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor) for name, tensor in module._parameters.items() if tensor is not None)


def own_buffers(module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor) for name, tensor in module._buffers.items() if tensor is not None)


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The optimizer's `step` without the wrappers that run its hooks and tell its scheduler."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


# Autograd


def in_backward() -> bool:
    return backward_id() != -1


def backward_id() -> int:
    return int(_C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass ends, unless that is by an exception."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def push_saved_hooks(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> bool:
    """Only where no others are active: checkpointing and `torch.func` need to see what is saved."""
    autograd = _C._autograd
    if not autograd._saved_tensors_hooks_is_enabled() or autograd._top_saved_tensors_default_hooks(True):
        return False
    autograd._push_saved_tensors_default_hooks(pack, unpack)
    return True


def pop_saved_hooks(pack: Callable[[Tensor], Any]) -> None:
    top = _C._autograd._top_saved_tensors_default_hooks(True)
    if top and top[0] == pack:
        _C._autograd._pop_saved_tensors_default_hooks()


def leaf_before_cast(tensor: Tensor) -> Tensor | None:
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)


# The dispatcher


def load_meta_kernels() -> None:
    """Their first use imports this. In a forward pass, that would tie its tensors in a cycle of frames."""
    importlib.import_module("torch._dynamo")


@functools.cache
def op_effects(op: Any) -> tuple[bool, tuple[int, ...]]:
    """Whether an op returns new tensors, and the positions of the arguments that it writes."""
    schema = op._schema
    creates = any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns)
    written = (
        i for i, a in enumerate(schema.arguments) if a.alias_info is not None and a.alias_info.is_write
    )
    return creates and op.namespace == "aten", tuple(written)


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call changes, with the statistics and cuDNN state that its schema leaves out."""
    found: list[Any] = []
    for position, name in _written_arguments(op):
        value = args[position] if position < len(args) else kwargs.get(name)
        found += value if isinstance(value, list | tuple) else [value]
    if found and (flag := _training_flag(op)) is not None and not args[flag]:
        return []
    return [value for value in found if isinstance(value, Tensor)]


@functools.cache
def _written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    names = [argument.name for argument in op._schema.arguments]
    unmarked = () if "backward" in op.__name__ else ("running_mean", "running_var", "dropout_state")
    return tuple((i, name) for i, name in enumerate(names) if i in op_effects(op)[1] or name in unmarked)


@functools.cache
def _training_flag(op: Any) -> int | None:
    """Its position, for an op that writes only statistics, and those only in training."""
    names = [argument.name for argument in op._schema.arguments]
    return names.index("training") if "training" in names and not op_effects(op)[1] else None


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Inside, an op is just its kernel, whatever autocast, inference mode or vmap is in force outside."""
    batching = _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_C._parse_dispatch_key("VmapMode")))
    with torch.inference_mode(False), _C._DisableAutocast(), _C._DisableFuncTorch(), batching:
        yield


_PASSED_THROUGH = ("detach", "alias", "lift_fresh", "view", "t", "transpose.int", "expand", "slice.Tensor")
"""Views take no memory. The first three must not reach Python: subclasses are made from their results."""


class Interposer:
    """Calls `handler(op, args, kwargs)` in place of each op, on the threads where it is turned on.

    A `TorchDispatchMode` would do the same, but torch takes other formulas for some ops under one (the
    gradients of `prod` and `cumprod`, for example), and their bits differ. A fallback kernel on a spare
    dispatch key changes no choice.
    """

    keys = _C.DispatchKeySet(_C.DispatchKey.Undefined)
    """Those that interposers have taken."""

    def __init__(self, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        keys = {name: _C._parse_dispatch_key(name) for name in ("Fake", "DeferredInit")}
        spare = [
            n for n, key in keys.items() if key is not None and not _C._dispatch_has_backend_fallback(key)
        ]
        if not spare:
            raise TierdError(f"torch {torch.__version__} has no spare dispatch key. Install torch 2.13.")
        self._key = keys[spare[0]]
        key_set = _C.DispatchKeySet(self._key)
        Interposer.keys |= key_set

        def fallback(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            with _C._ExcludeDispatchKeyGuard(key_set):
                return handler(op, args, kwargs)

        self._library = torch.library.Library("_", "IMPL")
        self._library.fallback(fallback, spare[0])
        self._views = torch.library.Library("aten", "IMPL")
        for name in _PASSED_THROUGH:
            self._views.impl(name, torch.library.fallthrough_kernel, spare[0])

    def turn(self, on: bool) -> None:
        _C._dispatch_tls_set_dispatch_key_included(self._key, on)
