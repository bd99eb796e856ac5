"""A copy of a user's study in the output folder, from which someone else can run it again.

It holds the study's file, the modules beside it that it imports, its prompts, and its direction and
problem files. Any other file may hold a secret, so it is copied only if the study lists it.
"""

# ruff: noqa: PTH100, PTH111, PTH112, PTH113 (Path's methods raise for a text that is no path)
import json
import os
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from offtarget import addresses
from offtarget.experiment import Arm, Experiment, keys
from offtarget.identity import digest
from offtarget.interventions import binding
from offtarget.pipeline import study_source
from offtarget.records import inputs, results, written
from offtarget.records.files import Row
from offtarget.records.folders import read_record
from offtarget.records.prompts import Reading

SCRIPT = "rerun.sh"
# Files that are named by an absolute path keep that path, under this folder.
_ELSEWHERE = "elsewhere"
# So many prompts of a list are sought in a file, unless they are short enough to be in any.
_SOUGHT, _FEWEST_CHARACTERS = 3, 12


@dataclass(frozen=True)
class StudyCopy:
    """`contents` are by their path in the copy, and so is `workplace`, from which `study` is run.

    `moved` gives the new text of each absolute path, and `left_out` are files that the code names.
    """

    contents: dict[str, bytes]
    workplace: str
    study: str
    moved: dict[str, str]
    left_out: list[str]

    @classmethod
    def of(cls, study: Path, reading: Reading, experiments: Sequence[Experiment]) -> "StudyCopy":
        """The files as they are now. `reading` is what the study read as it was loaded."""
        study = _absolute(study)
        modules = study_source.modules(study)
        references = [name for experiment in experiments for name in _references(experiment)]
        texts = [text for source in modules.values() for text in study_source.texts(source)]
        listed = [text for source in modules.values() for text in study_source.listed(source)]

        places = [Path.cwd(), *(path.parent for path in modules)]
        named = set(_files_named(texts, places)) - set(modules)
        sought = _sought(reading, texts)
        data = {*map(_absolute, reading.files), *_files_named(references, [Path.cwd()])}
        data |= {*_files_named(listed, places), *(p for p in named if _has_prompts(p, sought))}

        moved = _moved([*texts, *references], data)
        staying = [*modules, *(path for path in data if not _moved_name(path, moved))]
        from_here = set(_files_named([*texts, *references], [Path.cwd()])) & set(staying)
        is_relative = from_here or any(not path.is_absolute() for path in reading.files)
        workplace = Path.cwd() if is_relative else study.parent
        root = Path(os.path.commonpath([workplace, *(path.parent for path in staying)]))

        contents = {}
        for path in data:
            new_name = _moved_name(path, moved)
            for place in (path, workplace / new_name) if new_name else (path,):
                if place.is_relative_to(root):
                    contents[place.relative_to(root).as_posix()] = path.read_bytes()
        for path, source in modules.items():
            contents[path.relative_to(root).as_posix()] = study_source.rewritten(
                source, lambda text: moved.get(text) or _without_secrets(text)
            )
        left_out = sorted(path.name for path in named - data)
        workplace_name = workplace.relative_to(root).as_posix()
        return cls(contents, workplace_name, os.path.relpath(study, workplace), moved, left_out)

    def write(self, out: Path, experiment: Experiment) -> Path:
        """Write the copy for an experiment's runs. Returns the script that makes them again."""
        # An experiment keeps its id when one arm changes, and the earlier copy must stay.
        made = _made_by(experiment)
        arms = {arm.name: experiment.definition(arm) for arm in _arms_of(experiment, made)}
        folder = out / "studies" / f"{Path(self.study).stem}-{digest([experiment.id, arms])[:12]}"
        command, workplace = (
            shlex.join(self._command(experiment, made)),
            shlex.quote(self.workplace),
        )
        script = [
            "#!/bin/sh",
            "# Makes these runs again, in a folder named out. It passes on any further options.",
            'cd "$(dirname "$0")" || exit',
        ]
        if self.workplace != ".":
            script.append(f"mkdir -p ./{workplace} && cd ./{workplace} || exit")
        script.append(f'exec {command} "$@"\n')
        written.replace(folder, "study", self.contents | {SCRIPT: "\n".join(script).encode()})
        return folder / SCRIPT

    def _command(self, experiment: Experiment, made: Sequence[Row]) -> list[str]:
        """It has the arms and seeds of all the experiment's runs, whichever build made them."""
        arms = [arm.name for arm in _arms_of(experiment, made)]
        seeds = sorted({run["seed"] for run in made if run["arm"] in arms})
        command = ["offtarget", "build", "--study", self.study, "--profile", experiment.profile]
        if arms:
            command += ["--arms", ",".join(arms), "--seeds", ",".join(map(str, seeds))]
        changes = {name: getattr(experiment.settings, name) for name in experiment.changes}
        if os.path.isdir(experiment.settings.model):
            changes["model"] = str(_absolute(Path(experiment.settings.model)))
        for name, value in changes.items():
            text = self.moved.get(value, value) if isinstance(value, str) else json.dumps(value)
            command += ["--set", f"{name}={text}"]
        return command


def _made_by(experiment: Experiment) -> list[Row]:
    """The records of an experiment's finished runs."""
    folders = results.members(experiment.home, experiment.id)
    return [read_record(folder / "run.json") for folder in folders]


def _arms_of(experiment: Experiment, made: Sequence[Row]) -> list[Arm]:
    return [arm for arm in experiment.study.arms if any(run["arm"] == arm.name for run in made)]


def _absolute(path: Path) -> Path:
    """Without following links, so that a file keeps the name by which the study knows it."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def _references(experiment: Experiment) -> Iterator[str]:
    """The files that the settings and the arms' interventions name."""
    for arm in experiment.study.arms:
        settings = experiment.settings.updated(arm.changes)
        yield from (n.reference for n in keys.sources(settings).values() if n.kind == "file")
        bound = [binding.with_settings(each, settings) for each in arm.interventions]
        yield from filter(None, map(binding.direction_file, bound))


def _files_named(texts: Collection[str], places: Collection[Path]) -> Iterator[Path]:
    """The files that are there, if each text is taken for a path from each of the places."""
    for text in dict.fromkeys(texts):
        for place in dict.fromkeys(places):
            path = _absolute(place / os.path.expanduser(text)) if text.isprintable() else place
            if os.path.isfile(path):
                yield path


def _sought(reading: Reading, in_source: Collection[str]) -> list[list[str]]:
    """The first prompts of each list that the study's own code may have read from a file."""
    firsts = [texts[:_SOUGHT] for texts in reading.texts if texts[0] not in in_source]
    return [texts for texts in firsts if len("".join(texts)) >= _FEWEST_CHARACTERS]


def _has_prompts(path: Path, sought: Collection[Sequence[str]]) -> bool:
    """Whether a file holds all the prompts of one of these lists."""
    if not sought or path.stat().st_size > inputs.MAX_BYTES:
        return False
    content = path.read_bytes()
    return any(
        all(any(form in content for form in _stored_forms(text)) for text in texts)
        for texts in sought
    )


def _stored_forms(text: str) -> list[bytes]:
    """A prompt's first line as a text, CSV or JSON file holds it."""
    line = text.strip().partition("\n")[0]
    forms = line, line.replace('"', '""'), json.dumps(line)[1:-1]
    return [form.encode(errors="replace") for form in forms if form]


def _moved(texts: Collection[str], data: Collection[Path]) -> dict[str, str]:
    """A path in the copy for each text that is the absolute path of a data file or its folder."""
    moved: dict[str, str] = {}
    parts = {part for text in texts for part in text.split("/")}
    for text in dict.fromkeys(texts):
        if text.isprintable() and text.startswith(("/", "~/")):
            path = _absolute(Path(text))
            below = [file.relative_to(path) for file in data if file.is_relative_to(path)]
            # A folder leads to a file only if the code has the rest of the way too.
            if path.name and any(parts.issuperset(rest.parts) for rest in below):
                ending = "/" if text.endswith("/") else ""
                moved[text] = f"{_ELSEWHERE}/{path.relative_to(path.anchor)}{ending}"
    return moved


def _moved_name(path: Path, moved: Collection[str]) -> str:
    """A data file's path from the workplace, if the code reaches it by an absolute one."""
    if any(path.is_relative_to(_absolute(Path(text))) for text in moved):
        return f"{_ELSEWHERE}/{path.relative_to(path.anchor)}"
    return ""


def _without_secrets(text: str) -> str:
    """An address loses its login and query. Running text, such as a prompt, stays as it is."""
    return addresses.hidden(text) if len(text.split()) == 1 else text
