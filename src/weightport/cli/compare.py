"""`weightport compare`."""

import click

from weightport.cli.options import ADDRESS, json_option
from weightport.comparison import compare


@click.command()
@click.argument("reference", type=ADDRESS)
@click.argument("port", type=ADDRESS)
@click.option("--html", type=click.Path(dir_okay=False), metavar="FILE", help="Also write a page with every module.")
@json_option
def command(reference: str, port: str, html: str | None, as_json: bool) -> None:
    """Find the first module where the saved trace PORT departs from REFERENCE. Exit status 1 if there is one."""
    comparison = compare(reference, port)
    if html:
        comparison.html(html)
    click.echo(comparison.json() if as_json else str(comparison))
    click.get_current_context().exit(0 if comparison.ok else 1)
