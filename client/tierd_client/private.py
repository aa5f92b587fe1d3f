"""Every use of torch's private parts. `check` names those that the installed version lacks."""

import functools
import importlib
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tierd.errors import TierdError

_C: Any = torch._C
NEEDED = (
    "UntypedStorage._swap_data_ptr_",
    "Tensor.const_data_ptr",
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
    "nn.utils.clip_grad._clip_grads_with_norm_",
    "utils._foreach_utils._foreach_supported_types",
    "optim.Optimizer.profile_hook_step",
    "overrides.redispatch_function",
    "utils._pytree.tree_leaves",
    "autograd.Variable._execution_engine.queue_callback",
    "_C.TensorBase.numpy",
)
CLIPPING = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
"""The function that `clip_grad_norm_` ends in, however it was imported."""


def check() -> None:
    missing = []
    for name in NEEDED:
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


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def address(storage: UntypedStorage) -> int:
    """Unlike `data_ptr`, this does not count as a write."""
    return int(as_bytes(storage).const_data_ptr())  # type: ignore[attr-defined]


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


def converts_nothing(tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `tensor.to(*args, **kwargs)` returns `tensor` itself."""
    try:
        device, dtype, _, memory_format = _C._nn._parse_to(*args, **kwargs)
    except (TypeError, RuntimeError):  # `copy=`, or an error that `to` will raise itself.
        return False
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


def is_cast_of_leaf(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return False
    return hasattr(node.next_functions[0][0], "variable")


# The dispatcher


@functools.cache
def op_effects(op: Any) -> tuple[bool, tuple[int, ...]]:
    """Whether an op returns new tensors, and the positions of the arguments that it writes."""
    schema = op._schema
    creates = any(r.alias_info is None and "Tensor" in str(r.type) for r in schema.returns)
    written = (
        i for i, a in enumerate(schema.arguments) if a.alias_info is not None and a.alias_info.is_write
    )
    return creates and op.namespace == "aten", tuple(written)


_PASSED_THROUGH = ("detach", "alias", "lift_fresh", "view", "t", "transpose.int", "expand", "slice.Tensor")
"""Views take no memory. The first three must not reach Python: subclasses are made from their results."""


class Interposer:
    """Calls `handler(op, args, kwargs)` in place of each op, on the threads where it is turned on.

    A `TorchDispatchMode` would do the same, but torch takes other formulas for some ops under one (the
    gradients of `prod` and `cumprod`, for example), and their bits differ. A fallback kernel on a spare
    dispatch key changes no choice.
    """

    def __init__(self, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        keys = {name: _C._parse_dispatch_key(name) for name in ("Fake", "DeferredInit")}
        spare = [
            n for n, key in keys.items() if key is not None and not _C._dispatch_has_backend_fallback(key)
        ]
        if not spare:
            raise TierdError(f"torch {torch.__version__} has no spare dispatch key. Install torch 2.13.")
        self._key = keys[spare[0]]
        key_set = _C.DispatchKeySet(self._key)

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
