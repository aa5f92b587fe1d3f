"""The plain tensors that hold a tensor subclass's bytes."""

from torch import Tensor, nn

from tierd_client import private

_DEPTH = 3


def parts_of(tensor: Tensor) -> list[Tensor]:
    """A wrapper's inner tensors, or a quantized parameter and its scales. Some may share a storage."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return [tensor]
    if inner := private.inner_tensors(tensor):
        with private.unguarded():  # A view keeps its base, which would be an unknown alias.
            return inner + [base for part in inner if (base := private.base(part)) is not part]
    with private.unguarded():
        is_quantized = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        return [tensor, *_held_by(tensor, _DEPTH)] if is_quantized else [tensor]


def _held_by(holder: object, depth: int) -> list[Tensor]:
    found = []
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, Tensor):
            found += [] if isinstance(value, nn.Parameter) or value.requires_grad else [value]
        elif depth > 1 and not callable(value):
            found += _held_by(value, depth - 1)
    return found
