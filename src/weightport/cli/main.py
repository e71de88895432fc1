"""The `weightport` command. Exit status: 0 fine, 1 differences found, 2 error."""

import gc
import io
import os
import signal
import sys
from importlib import import_module
from typing import Any

import click

from weightport.cli.printing import printable_lines
from weightport.core.errors import WeightportError

# Each is a module here.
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
    """Holds a stub for each command, which serves to list, complete and suggest it. Only one that runs is imported."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, stub, rest = super().resolve_command(ctx, args)
        return name, stub and import_module(f"{__package__}.{name}").command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WeightportError as error:
            raise _Failure(printable_lines(str(error))) from error
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except BrokenPipeError:  # click would exit with 1, which here means that differences were found.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)


@click.group(
    cls=_Commands,
    commands=[click.Command(name, short_help=summary) for name, summary in _COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="A checkpoint is a file, a folder, a URL or hf://org/name[/file]. "
    "The exit status is 0 if all is fine, 1 if differences were found, and 2 for an error.",
)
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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may hold what the terminal's encoding lacks.
    try:
        cli(prog_name="weightport")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(2)  # Python's own status would be 1, which here means that differences were found.
    finally:
        gc.freeze()  # Spares the interpreter a last collection as it exits.
