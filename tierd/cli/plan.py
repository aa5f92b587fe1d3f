"""`tierd plan`: the planners, on files."""

import typer

from tierd.cli import plan_estimate, plan_layout, plan_partition, plan_swap

plan = typer.Typer(help="Plan from a file or a model's size, with no job running.", no_args_is_help=True)
plan.command()(plan_swap.swap)
plan.command()(plan_estimate.estimate)
plan.command()(plan_layout.layout)
plan.command()(plan_partition.partition)
