"""The `weightport` command. Exit status: 0 fine, 1 differences found, 2 error."""

import gc
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from weightport.core.errors import WeightportError
from weightport.core.names import printable

# Each is a module here. Their summaries stand in this table so that `--help` imports none of them.
_COMMANDS = {
    "inspect": "List a checkpoint's tensors.",
    "convert": "Write a checkpoint in another format, layout or dtype.",
    "diff": "Compare two checkpoints tensor by tensor.",
    "verify": "Check structure, checksums, NaN and infinity.",
    "recipes": "List the built-in recipes, or print one.",
    "infer": "Work out the recipe between two checkpoints.",
    "compare": "Find the first layer where two saved traces differ.",
}


class _Failure(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"{__package__}.{cmd_name}").command
        command.name = cmd_name
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WeightportError as error:
            raise _Failure("\n".join(map(printable, str(error).split("\n")))) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except BrokenPipeError:  # click would exit with 1, which here means that differences were found.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="weightport")
def cli() -> None:
    """Move a model's weights between frameworks, and prove that the port is right."""


def main() -> None:
    # The command multiplies no large matrices, and starting OpenBLAS's threads is a good part of importing NumPy.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # It makes many objects and few cycles, so collecting is wasted time.
    gc.disable()
    # Ask for a stop as Ctrl-C does, so that an unfinished output is cleared away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cli(prog_name="weightport")
    finally:
        gc.freeze()  # Spares the interpreter a last collection as it exits.
