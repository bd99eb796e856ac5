"""Finding a study: by the name that a package registers it under, or in a user's file."""

import importlib.metadata
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path

from offtarget.errors import OfftargetError, first_line, unknown
from offtarget.experiment import neighbours
from offtarget.experiment.study import Study
from offtarget.identity import digest

GROUP, VARIABLE = "offtarget.studies", "STUDY"
# By path, each study file's text as it was last loaded. A build's notebooks inherit it, so that
# saving the file meanwhile cannot part the build's runs.
texts: dict[str, str] = {}
inherited_texts: dict[str, str] = {}


def _entries() -> dict[str, importlib.metadata.EntryPoint]:
    return {entry.name: entry for entry in importlib.metadata.entry_points(group=GROUP)}


def built_in_names() -> list[str]:
    """The studies that come with this package, and have their own notebooks."""
    return [name for name, entry in _entries().items() if entry.module.startswith("offtarget.")]


def find(name: str) -> Study:
    """The study that a package registers under `name`, or that the file `name` sets."""
    entries, path = _entries(), Path(name).expanduser()
    if name in built_in_names():
        return entries[name].load()
    if name not in entries and path.suffix != ".py":
        raise unknown("study", name, [*entries, "a file that ends in .py"])
    if name not in entries and not path.is_file():
        raise OfftargetError(f"there is no study file at {path}")
    try:
        if name in entries:
            study, path = (
                entries[name].load(),
                Path(inspect.getfile(sys.modules[entries[name].module])),
            )
        else:
            study = _from_file(path)
    except (Exception, SystemExit) as error:  # Whatever the user's code raised.
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None)
        kind = "" if isinstance(error, OfftargetError) else f"{type(error).__name__}: "
        place = f"{name}, line {line}" if line else name
        raise OfftargetError(f"{place}: {kind}{first_line(error)}") from error
    if not isinstance(study, Study):
        raise OfftargetError(f"{name} must set {VARIABLE} to a Study")
    if study.name in built_in_names() and not _only_adds_arms(study, entries[study.name].load()):
        raise OfftargetError(
            f"{name} may not take the name {study.name}: choose another, "
            f"or change that study by {study.name}.STUDY.with_arms alone"
        )
    return study


def _only_adds_arms(study: Study, original: Study) -> bool:
    added = [arm for arm in study.arms if arm.name in study.added]
    return study == (original.with_arms(*added) if added else original)


def _from_file(path: Path) -> object:
    neighbours.allow(path.resolve().parent)
    # From its source each time: cached bytecode can miss an edit of the same size and second.
    module = type(sys)(f"offtarget_study_{digest(str(path.resolve()))[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    key = str(path.resolve())
    if key in inherited_texts:
        texts[key] = inherited_texts[key]
    else:
        texts[key] = importlib.util.decode_source(path.read_bytes())
    exec(compile(texts[key], path, "exec", dont_inherit=True), vars(module))
    return getattr(module, VARIABLE, None)
