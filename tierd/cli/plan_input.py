"""Reading a planner's input file, or standard input for `-`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tierd.errors import SettingError
from tierd.text import printable

T = TypeVar("T")


def read_input(path: Path, parse: Callable[[bytes], T]) -> T:
    try:
        return parse(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    except OSError as error:
        raise SettingError(f"Cannot read {printable(str(path))}: {error.strerror}.") from None
    except SettingError as error:
        raise SettingError(printable(f"{path}: {error}")) from None
