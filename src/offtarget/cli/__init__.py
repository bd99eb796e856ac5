"""The `offtarget` command. Each subcommand imports what it needs, so that the help is instant."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from offtarget import __version__, addresses
from offtarget.cli import auditing, building, studies, tools
from offtarget.errors import OfftargetError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for module in (building, auditing, studies, tools):
    for name, command in module.COMMANDS.items():
        app.command(name, context_settings={"help_option_names": ["-h", "--help"]})(command)


def _version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _program(
    version: Annotated[bool, typer.Option("--version", callback=_version)] = False,
) -> None:
    """What reinforcement learning teaches a language model beside the task."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, by default the process's own, and return its exit code."""
    command = typer.main.get_command(app)
    given = list(sys.argv[1:] if arguments is None else arguments)
    try:
        # Typer's own way to run it would print several lines for a mistake, and keep Ctrl-C quiet.
        with command.make_context("offtarget", given) as context:
            command.invoke(context)
        sys.stdout.flush()
    except typer.Exit as ended:
        return ended.exit_code
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted; Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OfftargetError, OSError) as error:
        print(addresses.hidden(f"offtarget: {error}"), file=sys.stderr)
        return 1
    except typer.TyperException as error:
        program = getattr(getattr(error, "ctx", None), "command_path", "offtarget")
        message = addresses.hidden(" ".join(error.format_message().split()))
        print(f"{program}: {message} (see {program} --help)", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("offtarget: interrupted; the same command continues", file=sys.stderr)
        return 130
    return 0
