"""The `tierd` command."""

import sys

import typer

from tierd.cli import demo, plan, serve, status, suspend, trace
from tierd.errors import TierdError

app = typer.Typer(
    help="Train PyTorch models in less memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(status.status)
app.command()(suspend.suspend)
app.command()(suspend.resume)
app.command()(trace.trace)
app.command()(demo.demo)
app.add_typer(plan.plan, name="plan")


def main() -> None:
    try:
        app(prog_name="tierd")
    except TierdError as error:
        sys.exit(f"tierd: {error}")
