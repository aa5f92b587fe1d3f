"""Devices: all that the runtime asks of the place where a job computes."""

import torch

from tierd.errors import SettingError
from tierd_client.devices.base import Device
from tierd_client.devices.cpu import CpuDevice


def open_device(device: torch.device) -> Device:
    if device.type != "cpu":
        raise SettingError(f"This release of tierd runs jobs on the CPU only, not on {str(device)!r}.")
    return CpuDevice()
