"""A job's options, checked before anything is touched."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from tierd.config import DriveSetting
from tierd.errors import SettingError, unknown
from tierd.protocol import MAX_NAME_LENGTH
from tierd.sizes import Limit, parse_limit
from tierd_client import devices
from tierd_client.units import Kind

_WAIT_SECONDS = 600.0
OFFLOADS = {
    "activations": Kind.ACTIVATION,
    "parameters": Kind.PARAMETER,
    "gradients": Kind.GRADIENT,
    "optimizer": Kind.OPTIMIZER,
}


@dataclass(frozen=True)
class Options:
    memory: Limit | None
    host_memory: Limit | None
    drives: tuple[DriveSetting, ...] | None
    offload: frozenset[Kind]
    device: torch.device | None
    recompute: bool
    step_in_backward: bool
    master_weights: bool
    verify: bool
    wait_seconds: float
    name: str
    daemon: Path | None

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(Options)]
        for name in given:
            if name not in known:
                raise unknown("option", name, known)
        given = {name: value for name, value in given.items() if value is not None}

        def typed(name: str, types: Any, wanted: str, default: Any) -> Any:
            if name in given and not isinstance(given[name], types):
                raise SettingError(f"{name}= must be {wanted}, not {given[name]!r}.")
            return given.get(name, default)

        def limit(name: str) -> Limit | None:
            return parse_limit(given[name], f"{name}=") if name in given else None

        offload = listed(given.get("offload", OFFLOADS))
        for name in offload:
            if not isinstance(name, str) or name not in OFFLOADS:
                raise unknown("offload", name, OFFLOADS)
        daemon = typed("daemon", str | os.PathLike, "the path of a socket", None)
        wait_seconds = typed("wait_seconds", int | float, "a number", _WAIT_SECONDS)
        if isinstance(wait_seconds, bool) or not wait_seconds >= 0:
            raise SettingError(f"wait_seconds= must be a number, 0 or more, not {wait_seconds!r}.")
        if len(name := typed("name", str, "a string", _script_name())) > MAX_NAME_LENGTH:
            raise SettingError(f"name= has {len(name):,} characters, and may have {MAX_NAME_LENGTH}.")
        return Options(
            memory=limit("memory"),
            host_memory=limit("host_memory"),
            drives=tuple(map(DriveSetting.parse, listed(given["drives"]))) if "drives" in given else None,
            offload=frozenset(OFFLOADS[name] for name in offload),
            device=_device(given["device"]) if "device" in given else None,
            recompute=typed("recompute", bool, "True or False", False),
            step_in_backward=typed("step_in_backward", bool, "True or False", False),
            master_weights=typed("master_weights", bool, "True or False", False),
            verify=typed("verify", bool, "True or False", False),
            wait_seconds=wait_seconds,
            name=name.encode(errors="replace").decode(),
            daemon=None if daemon is None else Path(daemon).expanduser().absolute(),
        )


def listed(value: Any) -> list[Any]:
    """The items of a collection, or the one item that stands in for it."""
    single = isinstance(value, str | torch.nn.Module | torch.Tensor) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise SettingError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def _script_name() -> str:
    stem = Path(sys.argv[0]).stem if sys.argv else ""
    return stem if stem and not stem.startswith(("-", "__")) else "python"


def _device(value: Any) -> torch.device:
    try:
        device = torch.device(value)
    except (RuntimeError, TypeError):
        raise SettingError(f"device= must name a torch device, such as 'cuda', not {value!r}.") from None
    return devices.resolve(device)
