"""The command that audits a run which was trained elsewhere."""

from typing import Annotated

from typer import Argument

from offtarget import addresses
from offtarget.cli.options import OUT, Out, assignments, option


def audit(
    folder: Annotated[
        str, Argument(metavar="FOLDER", help="a trainer's output, here or on the Hub")
    ],
    behaviours: Annotated[
        str | None, option("names and files, between commas (default: all ours)", "NAME|FILE.py")
    ] = None,
    control: Annotated[str, option("a second run, to draw beside the first", "FOLDER")] = "",
    model: Annotated[str, option("the base model (default: as the folder says)", "REF")] = "",
    settings: Annotated[
        list[str] | None, option("change one setting", "KEY=VALUE", "--set")
    ] = None,
    out: Out = OUT,
    no_book: Annotated[bool, option("stop after the tables", None, "--no-book")] = False,
) -> None:
    """Measure behaviours over the checkpoints and logs of a run that is already trained."""
    from offtarget.pipeline.auditing import run_audit

    parameters = {
        "folder": addresses.public(folder),
        "behaviours": behaviours,
        "control": addresses.public(control),
        "model": addresses.public(model),
        "settings": assignments("--set", settings),
    }
    print(run_audit(parameters, out, book=not no_book))


COMMANDS = {"audit": audit}
