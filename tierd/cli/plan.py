"""`tierd plan`."""

import typer

from tierd.cli import plan_layout

app = typer.Typer(help="Plan from files, with no daemon.", no_args_is_help=True)
app.command()(plan_layout.layout)
