"""Torch's global settings that choose kernels. A backward pass may run under others than its forward pass."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

Settings = tuple[Any, ...]
# Torch has two interfaces to TF32. The older comes first, since it sets the newer too.
_FLAGS = """cudnn.allow_tf32 cuda.matmul.fp32_precision cudnn.conv.fp32_precision cudnn.rnn.fp32_precision
mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision mkldnn.rnn.fp32_precision mkldnn.enabled
mkldnn.deterministic cudnn.enabled cudnn.benchmark cudnn.deterministic cuda.matmul.allow_fp16_accumulation
cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction"""


def _flag(path: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    holder, _, name = path.rpartition(".")
    found = operator.attrgetter(holder)(torch.backends)
    return functools.partial(getattr, found, name), functools.partial(setattr, found, name)


@functools.cache
def _accessors() -> list[tuple[Callable[[], Any], Callable[[Any], None]]]:
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *map(_flag, _FLAGS.split()),
    ]


def _read(get: Callable[[], Any]) -> Any:
    try:
        return get()
    except RuntimeError:  # The older interface, once the newer has been used.
        return None


def current() -> Settings:
    return tuple(_read(get) for get, _ in _accessors())


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    before = current()
    try:
        _apply(settings)
        yield
    finally:
        _apply(before)


def _apply(settings: Settings) -> None:
    for (get, put), value in zip(_accessors(), settings, strict=True):
        if value is not None and _read(get) != value:
            put(value)
