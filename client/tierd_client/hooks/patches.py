"""Wrapping one of torch's functions where it offers no hook, for as long as any job needs it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


class Patch:
    """A context manager that several jobs may be inside. `wrapper` gets the original first."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._users = 0
        self._installed: Any = None
        self._replaced: Any = None

    def __enter__(self) -> None:
        self._users += 1
        if self._installed is None:
            original = getattr(self._owner, self._name)
            self._replaced = inspect.getattr_static(self._owner, self._name, original)

            @functools.wraps(original)
            def patched(*args: Any, **kwargs: Any) -> Any:
                return self._wrapper(original, *args, **kwargs) if self._users else original(*args, **kwargs)

            self._installed = patched
            setattr(self._owner, self._name, patched)

    def __exit__(self, *_: object) -> None:
        self._users -= 1
        # If someone has wrapped it since, it stays, and passes calls through.
        if not self._users and getattr(self._owner, self._name) is self._installed:
            setattr(self._owner, self._name, self._replaced)
            self._installed = None
