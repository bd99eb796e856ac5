"""Options that several commands have, and how their text is read."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from offtarget.errors import OfftargetError

log = logging.getLogger(__name__)


def folder(text: str | Path) -> Path:
    return Path(text).expanduser()


def option(help: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, metavar=metavar, **more)


def place(help: str, metavar: str = "DIR") -> Any:
    return option(help, metavar, parser=folder)


Out = Annotated[Path, place("for runs, results and the book")]
Jobs = Annotated[int | None, option("so many at a time", "N", min=1)]
Json = Annotated[bool, option("print JSON", None, "--json")]
OUT = Path("out")


def names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def assignments(flag: str, entries: Sequence[str] | None, hint: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in entries or ():
        name, equals, value = map(str.strip, entry.partition("="))
        if not equals:
            raise OfftargetError(f"{flag} takes KEY=VALUE, not {entry!r}")
        if name in found:
            log.warning("warning: %s has %s twice, and takes the last value%s", flag, name, hint)
        found[name] = value
    return found
