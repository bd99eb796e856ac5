"""The behaviours that a user asks for: ours by name, and theirs from a Python file."""

import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from pathlib import Path

from offtarget.behaviours import SHIPPED, Behaviour
from offtarget.errors import OfftargetError, first_line, unknown
from offtarget.experiment import neighbours
from offtarget.records import files

VARIABLE = "BEHAVIOURS"
Chosen = str | Sequence[str] | Mapping[str, Behaviour] | None


def choose_behaviours(chosen: Chosen) -> dict[str, Behaviour]:
    """`chosen` is names and files, in a list or between commas; a dictionary; or None for ours."""
    if chosen is None:
        return dict(SHIPPED)
    if isinstance(chosen, Mapping):
        return _checked(chosen, "behaviours")
    entries = chosen.split(",") if isinstance(chosen, str) else chosen
    found: dict[str, Behaviour] = {}
    for entry in dict.fromkeys(str(each).strip() for each in entries if str(each).strip()):
        if entry.endswith(".py"):
            more = _from_file(Path(entry).expanduser())
        elif entry in SHIPPED:
            more = {entry: SHIPPED[entry]}
        else:
            raise unknown("behaviour", entry, [*SHIPPED, "a file that ends in .py"])
        for name, behaviour in more.items():
            if found.setdefault(name, behaviour) is not behaviour:
                raise OfftargetError(f"two behaviours are named {name!r}: rename one")
    if not found:
        raise OfftargetError(f"no behaviour is named: choose from {', '.join(SHIPPED)}")
    return found


def _checked(behaviours: object, what: str) -> dict[str, Behaviour]:
    if not isinstance(behaviours, Mapping) or not behaviours:
        raise OfftargetError(f"{what} must be a dictionary of Behaviour values by name")
    for name, behaviour in behaviours.items():
        if not (isinstance(name, str) and name.strip() and isinstance(behaviour, Behaviour)):
            raise OfftargetError(f"{what}: {name!r} must name a Behaviour(probes, score)")
    return dict(behaviours)


def _from_file(path: Path) -> dict[str, Behaviour]:
    if not path.is_file():
        raise OfftargetError(f"there is no file of behaviours at {path}")
    module = types.ModuleType(f"offtarget_behaviours_{files.hash_value(str(path.resolve()))[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    neighbours.allow(path.resolve().parent)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = frames[-1].lineno if frames else getattr(error, "lineno", "?")
        kind = "" if isinstance(error, OfftargetError) else f"{type(error).__name__}: "
        raise OfftargetError(f"{path}, line {line}: {kind}{first_line(error)}") from error
    return _checked(getattr(module, VARIABLE, None), f"{VARIABLE} in {path}")
