"""Putting random generators back as they were."""

from collections.abc import Callable

import torch


def save(*generators: torch.Generator) -> Callable[[], bool]:
    """The call that restores them, and says whether any had changed."""
    states = {generator: generator.get_state() for generator in generators}

    def restore() -> bool:
        changed = [g for g, state in states.items() if not torch.equal(state, g.get_state())]
        for generator in changed:
            generator.set_state(states[generator])
        return bool(changed)

    return restore
