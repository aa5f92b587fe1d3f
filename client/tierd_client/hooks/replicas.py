"""DDP: its gradients stay, and what it broadcasts is fetched a bucket at a time."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tierd.errors import SettingError
from tierd_client import private
from tierd_client.hooks.patches import Patch
from tierd_client.hooks.state import ModelState
from tierd_client.options import Options
from tierd_client.units import member_of


def adopt(state: ModelState, options: Options, model: DistributedDataParallel) -> None:
    if options.step_in_backward:
        raise SettingError(
            "step_in_backward=True would apply each gradient before DDP has averaged it. "
            "Turn it off, or use FSDP2."
        )
    for name, parameter in model.module.named_parameters():
        state.track(parameter, name).is_replicated = parameter.requires_grad


def is_in_lockstep(module: nn.Module) -> bool:
    """Whether every rank must make the call that is about to be made."""
    if isinstance(module, DistributedDataParallel):
        return torch.is_grad_enabled() and module.require_backward_grad_sync
    return private.is_sharded(module)


def _broadcast(
    original: Callable[..., None], group: Any, tensors: list[Tensor], size: int, *rest: Any
) -> None:
    if not any(map(member_of, tensors)):
        original(group, tensors, size, *rest)
        return
    for bucket in private.broadcast_buckets(tensors, size):
        call: Callable[[], None] = functools.partial(original, group, bucket, size, *rest)
        for keeper in {member.keeper for member in map(member_of, bucket) if member}:
            call = functools.partial(keeper.run_with, bucket, call)
        call()


BROADCAST = Patch(*private.BROADCASTING, _broadcast)
