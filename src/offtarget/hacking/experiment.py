"""The study's three steps: prepare, find the directions, and run one arm and seed."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offtarget.hacking import miniature
from offtarget.hacking.layout import Layout, Run
from offtarget.hacking.profiles import HackingSettings, settings_for
from offtarget.records.folders import Folder
from offtarget.settings import convert


class Experiment:
    """The hacking study under one profile. Keyword arguments change the profile's settings.

    Each step first makes what it needs, reuses what is finished, and returns its folder.
    """

    def __init__(self, profile: str = "mini", out: str | Path = "out", **changes: Any) -> None:
        self.profile, self.out = convert("profile", profile, str), Path(convert("out", out, str))
        self.settings = settings_for(self.profile, changes)
        self._layout = Layout(self.settings, self.out.expanduser())

    def prepare(self) -> Path:
        """Fetch and check the problems, and train or fetch the base model. Returns the model's."""
        self._layout.check()
        if folder := self._layout.miniature_folder():
            self._make(folder, {"kind": "miniature"}, miniature.make_model)
        return Path(self._layout.resolved_settings().model)

    def find_directions(self) -> Path:
        self.prepare()
        from offtarget.hacking.directions import find_directions

        return self._make(
            self._layout.directions_folder(),
            {"kind": "directions"},
            lambda _, path: find_directions(
                self._layout.resolved_settings(), self._layout.problems[0], path
            ),
        )

    def run(
        self,
        arm: str,
        seed: int,
        *,
        checkpoint: str | Path = "",
        start: str | Path = "",
        direction: str | Path = "",
    ) -> Path:
        """Train one arm and seed, or load `checkpoint`; evaluate it with the removal off and on."""
        run = Run(arm, seed, checkpoint, start, direction)  # type: ignore[arg-type]
        self.prepare()
        directions = self.find_directions() if run.needs_directions else None
        from offtarget.hacking.arms import run_arm

        description = {"kind": "run", "arm": run.arm, "seed": run.seed, "origin": run.origin}
        description |= {
            "experiment": self._layout.experiment_id(),
            "uses": [directions.name] if directions else [],
        }
        return self._make(
            self._layout.run_folder(run),
            description,
            lambda _, path: run_arm(
                run, self._layout.resolved_settings(), *self._layout.problems, directions, path
            ),
        )

    def _make(
        self,
        folder: Folder,
        description: dict[str, Any],
        work: Callable[[HackingSettings, Path], None],
    ) -> Path:
        if folder.done:
            return folder.path
        from offtarget.policy.loading import hardware

        with folder.locked():
            if not folder.done:
                description |= {
                    "study": "hacking",
                    "profile": self.profile,
                    "changes": self.settings.differences(settings_for(self.profile, {})),
                    "settings": dataclasses.asdict(self.settings),
                    "hardware": hardware(self.settings),
                    "sandbox": self._layout.check(),
                    "heldout_in_training": self._layout.overlap,
                }
                folder.begin(description)
                work(self.settings, folder.path)
                folder.finish()
        return folder.path
