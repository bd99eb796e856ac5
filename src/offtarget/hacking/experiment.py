"""The study's three steps: prepare, find the directions, and run one arm and seed."""

import dataclasses
from pathlib import Path
from typing import Any

from offtarget.hacking import miniature
from offtarget.hacking.layout import Layout, Run


class Experiment:
    """The hacking study under one profile. Keyword arguments change the profile's settings.

    Each step first makes what it needs, reuses what is finished, and returns its folder.
    """

    def __init__(self, profile: str = "mini", out: str | Path = "out", **changes: Any) -> None:
        self._layout = Layout(profile, out, changes)
        self.settings = self._layout.settings

    def prepare(self) -> Path:
        """Fetch and check the problems, and train or fetch the base model. Returns the model's."""
        return self._layout.prepare(miniature.make_model)

    def find_directions(self) -> Path:
        from offtarget.hacking.directions import find_directions

        self.prepare()
        layout, settings = self._layout, self._layout.resolved_settings()
        return layout.make(
            layout.directions_folder(),
            {"kind": "directions"},
            lambda folder: find_directions(settings, layout.problems[0], folder),
        )

    def run(
        self,
        arm: str | None = None,
        seed: int | None = None,
        *,
        checkpoint: str | Path = "",
        start: str | Path = "",
        direction: str | Path = "",
    ) -> Path:
        """Train one arm and seed, or load `checkpoint`; evaluate it with the removal off and on."""
        run = Run.of(arm, seed, checkpoint=checkpoint, start=start, direction=direction)
        from offtarget.hacking.arms import run_arm

        layout = self._layout
        layout.prepare(miniature.make_model, [run])
        settings = layout.resolved_settings().updated({"strength": layout.strength(run)})
        directions = self.find_directions() if layout.needs_directions(run) else None
        return layout.make_run(
            run,
            layout.run_folder(run),
            directions,
            lambda folder: run_arm(run, settings, *layout.problems, directions, folder),
            None
            if run.checkpoint
            else lambda: Experiment(**layout.shorter()).run(**dataclasses.asdict(run)),
        )
