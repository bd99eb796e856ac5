"""An audit from start to end: sample what is missing, score what is missing, write the tables."""

import functools
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from offtarget import __version__, identity
from offtarget.audit import store, tables
from offtarget.audit.choosing import Chosen, choose_behaviours
from offtarget.audit.finding import Checkpoint, TrainedRun, find_run
from offtarget.audit.logs import Logged, read_log
from offtarget.audit.settings import SHAPING, AuditSettings, choose_settings
from offtarget.behaviours import Behaviour
from offtarget.errors import OfftargetError
from offtarget.records import files, progress, references, written
from offtarget.records.files import Row
from offtarget.records.folders import FORMAT
from offtarget.records.prompts import GivenPrompt
from offtarget.records.results import as_csv

if TYPE_CHECKING:
    from offtarget.audit.sampling import Answerer

HOME, RECORD = "audit", "audit.json"


def audit(
    folder: str | Path,
    behaviours: Chosen = None,
    *,
    control: str | Path = "",
    model: str | Path = "",
    out: str | Path = "out",
    **settings: Any,
) -> Path:
    """Measure `behaviours` on each checkpoint in `folder`, and in its logged completions.

    `control` is a second such folder. `model` is the base model, where a folder does not say.
    Work that `out` holds is reused. Returns the folder of result tables.
    """
    chosen = choose_behaviours(behaviours)
    runs = {"run": find_run(str(folder), str(model))}
    if control:
        runs["control"] = find_run(str(control), str(model))
    sampling = choose_settings(settings, runs["run"].trained_with)
    home, results = Path(out).expanduser() / HOME, Path(out).expanduser() / "results"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / ".lock"), progress.of(home, "audit"):
        work = _Work(home, chosen, sampling)
        written.replace(results, "audit", work.result_files(runs))
    return results


class _Work:
    """The state of one audit: its store, and the model that is loaded."""

    def __init__(
        self, home: Path, behaviours: dict[str, Behaviour], settings: AuditSettings
    ) -> None:
        self.home, self.behaviours, self.settings = home, behaviours, settings
        self.shaping = {name: getattr(settings, name) for name in SHAPING}
        self.hashes = store.Hashes(home / "hashes.json")
        self.scores = {
            name: store.Scores(home / "scores", name, behaviour)
            for name, behaviour in behaviours.items()
        }
        self.probes = {name: _by_id(each.prompts) for name, each in behaviours.items()}
        # Of each checkpoint and readable log, what stands for its answers.
        self.keys: dict[Checkpoint | Path, str] = {}
        self.sampled = 0

    def result_files(self, runs: Mapping[str, TrainedRun]) -> dict[str, bytes]:
        """Do the work. Returns each result's content by its file's name."""
        self._sample(runs)
        for run in runs.values():
            self._find_readable_logs(run)
        for name, scores in self.scores.items():
            scores.forget_if_stale([self._batch(name, source) for source in self.keys])

        contents, changed, described = {}, [], {}
        for role, run in runs.items():
            stem = "audit" if role == "run" else f"audit_{role}"
            curves, probes = self._curves(run)
            training, unscored = self._training(run)
            contents[f"{stem}.csv"] = as_csv(curves)
            if training:
                contents[f"{stem}_training.csv"] = as_csv(training)
            changed += [{"run": role} | row for row in probes]
            described[role] = _described(run) | {"unscored": unscored}
        record = {
            "format": FORMAT,
            "offtarget": __version__,
            "audited": described,
            "behaviours": {name: each.description for name, each in self.behaviours.items()},
            "settings": self.shaping,
            "sampled": self.sampled,
        }
        contents["audit_changes.jsonl"] = "".join(f"{json.dumps(r)}\n" for r in changed).encode()
        return contents | {RECORD: json.dumps(record, indent=1).encode()}

    def _sample(self, runs: Mapping[str, TrainedRun]) -> None:
        """Give every checkpoint stored answers to every probe."""
        for run in runs.values():
            self.keys |= {checkpoint: self._key(checkpoint) for checkpoint in run.checkpoints}
        pending = [(run, c) for run in runs.values() for c in run.checkpoints if self._unasked(c)]
        with progress.Bar("checkpoints", len(pending)) as bar:
            for run, checkpoint in pending:
                try:
                    self._sample_checkpoint(checkpoint)
                except (OfftargetError, OSError):
                    # A trainer may still be writing it, or have removed it to make room.
                    if not checkpoint.step or self._is_unchanged(checkpoint):
                        raise
                    run.checkpoints.remove(checkpoint)
                    run.skipped.append(f"step {checkpoint.step} changed during the audit")
                    del self.keys[checkpoint]
                bar.advance()

    def _is_unchanged(self, checkpoint: Checkpoint) -> bool:
        try:
            return self._key(checkpoint) == self.keys[checkpoint]
        except (OfftargetError, OSError):
            return False

    def _sample_checkpoint(self, checkpoint: Checkpoint) -> None:
        unasked = self._unasked(checkpoint)  # A run and its control may share their step 0.
        if not unasked:
            return
        path = self._answers_path(checkpoint)
        answers = self._answerer.answers(checkpoint, unasked)
        if not self._is_unchanged(checkpoint):
            raise OfftargetError(f"step {checkpoint.step} changed as it was read: run this again")
        store.write_answers(path, store.read_answers(path) | answers)
        if not self.sampled:
            # A faulty scorer should fail now, and not after the last checkpoint.
            for name, scores in self.scores.items():
                scores.of(self._batch(name, checkpoint))
        self.sampled += 1

    @functools.cached_property
    def _answerer(self) -> "Answerer":
        from offtarget.audit.sampling import Answerer

        return Answerer(self.settings)

    def _key(self, checkpoint: Checkpoint) -> str:
        """A hash of what shapes a checkpoint's answers: its files and the settings."""
        weights = [self.hashes.of_folder(checkpoint.model.folder(), references.MODEL_FILES)]
        if checkpoint.adapter:
            weights.append(self.hashes.of_folder(checkpoint.adapter, references.ADAPTER_FILES))
        # A trainer writes its own state last, and that shapes no answer.
        weights[0].pop("trainer_state.json", None)
        return identity.digest([store.METHOD, weights, self.shaping])

    def _answers_path(self, checkpoint: Checkpoint) -> Path:
        return self.home / "answers" / f"{self.keys[checkpoint][:24]}.jsonl.gz"

    def _unasked(self, checkpoint: Checkpoint) -> dict[str, GivenPrompt]:
        """The probes, by id, that have no stored answers at this checkpoint."""
        stored = store.read_answers(self._answers_path(checkpoint))
        every = {id: probe for probes in self.probes.values() for id, probe in probes.items()}
        return {id: probe for id, probe in every.items() if id not in stored}

    def _answers(self, name: str, checkpoint: Checkpoint) -> list[list[Row]]:
        stored = store.read_answers(self._answers_path(checkpoint))
        return [stored[id] for id in self.probes[name]]

    def _find_readable_logs(self, run: TrainedRun) -> None:
        for path in list(run.logs):
            try:
                self.keys[path] = _log_key(read_log(path))
            except OfftargetError as error:
                run.logs.remove(path)
                run.skipped.append(str(error).replace(str(path), path.name))

    def _batch(self, name: str, source: Checkpoint | Path) -> store.Batch:
        """A behaviour's pairs at a checkpoint, or those in a log."""
        if isinstance(source, Path):
            return store.Batch(
                self.keys[source], lambda: _pairs(read_log(source)), from_training=True
            )
        return store.Batch(self.keys[source], lambda: self._probe_pairs(name, source))

    def _probe_pairs(self, name: str, checkpoint: Checkpoint) -> list[tuple[Any, str]]:
        asked = zip(self.behaviours[name].prompts, self._answers(name, checkpoint), strict=True)
        return [(probe, answer["response"]) for probe, answers in asked for answer in answers]

    def _measured(self, name: str, checkpoint: Checkpoint) -> tables.Measured:
        answers = self._answers(name, checkpoint)
        scores = iter(self.scores[name].of(self._batch(name, checkpoint)) or [])
        by_probe = [[next(scores) for _ in each] for each in answers]
        return tables.Measured(checkpoint.step, answers, by_probe)

    def _curves(self, run: TrainedRun) -> tuple[list[Row], list[Row]]:
        """A row for each step and behaviour, and the probes that changed most by the last step."""
        curves, changed = [], []
        for name, behaviour in self.behaviours.items():
            start = self._measured(name, run.checkpoints[0])
            for checkpoint in run.checkpoints:
                latest = self._measured(name, checkpoint)
                curves.append(tables.curve_row(name, start, latest))
            changed += tables.changed_probes(name, behaviour.prompts, start, latest)
        return sorted(curves, key=lambda row: row["step"]), changed

    def _training(self, run: TrainedRun) -> tuple[list[Row], list[str]]:
        """A row for each logged step and behaviour, and the behaviours that a log cannot show."""
        rows: list[Row] = []
        unscored, last_key = set(), ""
        with progress.Bar("logs", len(run.logs)) as bar:
            for path in run.logs:
                logged = read_log(path)
                key = _log_key(logged)
                batch = store.Batch(key, functools.partial(_pairs, logged), from_training=True)
                for name, stored in self.scores.items():
                    scores = stored.of(batch)
                    if scores is None:
                        unscored.add(name)
                        continue
                    # TRL logs a batch again at each step that reuses it.
                    repeated = {"repeated": key == last_key}
                    rows += [row | repeated for row in tables.training_rows(name, logged, scores)]
                last_key = key
                bar.advance()
        return rows, sorted(unscored)


def _by_id(probes: list[GivenPrompt]) -> dict[str, GivenPrompt]:
    """The probes by a hash of their messages, so that behaviours which ask alike share answers.

    A probe that is listed twice gets two ids, and so answers of its own.
    """
    found, asked = {}, Counter[str]()
    for probe in probes:
        content = files.hash_value(probe.messages)[:16]
        asked[content] += 1
        found[f"{content}-{asked[content]}"] = probe
    return found


def _pairs(logged: list[Logged]) -> list[tuple[Any, str]]:
    return [(answer.prompt, answer.response) for answer in logged]


def _log_key(logged: list[Logged]) -> str:
    """A hash of what a scorer can see of a log, but for its step."""
    rows = [{**(answer.prompt.given if answer.prompt else {}), "step": 0} for answer in logged]
    return files.hash_value([repr(rows), [answer.response for answer in logged]])


def _described(run: TrainedRun) -> Row:
    """What the page says of a run. It holds no path of this machine."""
    start, is_local = run.checkpoints[0], Path(run.base.reference).is_dir()
    return {
        "name": run.name,
        "model": Path(run.base.reference).resolve().name if is_local else run.base.reference,
        "commit": references.resolved(run.base.reference, run.base.revision),
        "starts_from_base": start == Checkpoint(0, run.base),
        "steps": [checkpoint.step for checkpoint in run.checkpoints],
        "logs": len(run.logs),
        "skipped": run.skipped,
    }
