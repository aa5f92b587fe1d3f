"""A random state for each slice's thread. Torch has one for all, so it is swapped in around each draw."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tierd_client import private
from tierd_client.devices.base import Device
from tierd_client.hooks.patches import Patch

States = dict[torch.Generator, torch.Tensor]


class _Own(threading.local):
    states: States | None = None
    shared: States | None = None
    """The program's, while this thread's are swapped in."""


_own, _lock = _Own(), threading.Lock()


def states_for(device: Device, count: int) -> list[States]:
    """Seeded from the program's generator, which moves on."""
    seeds = torch.randint(1 << 62, (count,), device="cpu").tolist()
    shared = dict.fromkeys(device.generators())
    return [{g: torch.Generator(g.device).manual_seed(seed).get_state() for g in shared} for seed in seeds]


@contextlib.contextmanager
def private_states(device: Device) -> Iterator[None]:
    """Gradient checkpointing saves the state and sets it again, and must get the slice's own."""
    _random_ops()
    with contextlib.ExitStack() as undo:
        for module in (torch, *([] if device.is_host else [torch.get_device_module(device.torch_device)])):
            for name in ("get_rng_state", "set_rng_state"):
                undo.enter_context(Patch(module, name, _with_own))
        yield


@contextlib.contextmanager
def drawing_from(states: States) -> Iterator[None]:
    _own.states = states
    _random_ops().turn(True)
    try:
        yield
    finally:
        _random_ops().turn(False)
        _own.states = None


@functools.cache
def _random_ops() -> private.RandomOps:
    return private.RandomOps(_swapped_in)


def _with_own(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _swapped_in():
        return original(*args, **kwargs)


@contextlib.contextmanager
def _swapped_in() -> Iterator[None]:
    if _own.states is None or _own.shared is not None:
        yield
        return
    _swap_in()
    try:
        yield
    finally:
        _swap_out()


def step_aside() -> Callable[[], None]:
    """For a thread that must wait in mid-op, as when autograd saves a mask. See `Turns`."""
    if _own.shared is None:
        return lambda: None
    _swap_out()
    return _swap_in


def _swap_in() -> None:
    assert _own.states is not None
    _lock.acquire()
    _own.shared = _exchanged(_own.states)


def _swap_out() -> None:
    if _own.shared is not None:
        _own.states, _own.shared = _exchanged(_own.shared), None
        _lock.release()


def _exchanged(states: States) -> States:
    before = {generator: generator.get_state() for generator in states}
    for generator, state in states.items():
        generator.set_state(state)
    return before
