"""`tierd demo`."""

import os
import sys
from typing import Annotated

import typer


def demo(steps: Annotated[int, typer.Option(min=1, help="Training steps for each run.")] = 3) -> None:
    """Train with and without tierd, and compare memory, time and weights."""
    os.execv(sys.executable, [sys.executable, "-m", "tierd_client.demo", "--steps", str(steps)])
