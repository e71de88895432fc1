"""`weightport verify`."""

from typing import Any

import click

from weightport.cli.options import ADDRESS, json_option, source_options
from weightport.cli.printing import print_json
from weightport.transfer.verify import verify


@click.command()
@click.argument("source", type=ADDRESS)
@json_option
@source_options
def command(source: str, as_json: bool, **options: Any) -> None:
    """Read all of SOURCE. Exit status 1 if it holds NaN or infinity, 2 if it is damaged."""
    result = verify(source, **options)
    if as_json:
        print_json({key: getattr(result, key) for key in ("ok", "tensors", "checksummed", "nan", "infinite")})
    else:
        click.echo(str(result))
    click.get_current_context().exit(0 if result.ok else 1)
