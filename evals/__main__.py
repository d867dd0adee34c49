"""`python -m evals`: the commands that must run from a bare checkout, with nothing installed."""

import typer

from jaxedge.cli import run

from .gpu.commands import gpu_check, gpu_compile

if __name__ == "__main__":
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.command("gpu-check")(gpu_check)
    app.command("gpu-compile")(gpu_compile)
    run(app)
