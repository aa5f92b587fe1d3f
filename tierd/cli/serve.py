"""`tierd serve`."""

import asyncio
from dataclasses import replace
from typing import Annotated

import typer

from tierd import configure
from tierd.cli.settings import warn_of_strays, with_settings


@with_settings()
def serve(
    given: dict[str, configure.Given], transient: Annotated[bool, typer.Option(hidden=True)] = False
) -> None:
    """Run the daemon until it is interrupted. Flags win over TIERD_* variables, which win over --config."""
    from tierd.serve import logs
    from tierd.serve.daemon import Daemon  # The other commands need not wait for FastAPI to load.

    settings = replace(configure.settings_of(given), transient=transient)
    logs.set_up(settings.log_level, settings.log_format)
    warn_of_strays()
    asyncio.run(Daemon(settings).run())
