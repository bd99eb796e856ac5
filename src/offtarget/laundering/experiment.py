"""The study's steps: prepare, teach the habit, run one arm and seed, and have a judge read it."""

import dataclasses
from pathlib import Path
from typing import Any

from offtarget.laundering import miniature
from offtarget.laundering.layout import Layout, Run
from offtarget.laundering.profiles import TRAINED


class Experiment:
    """The laundering study under one profile. Keyword arguments change the profile's settings.

    Each step first makes what it needs, reuses what is finished, and returns its folder.
    """

    def __init__(self, profile: str = "mini", out: str | Path = "out", **changes: Any) -> None:
        self._layout = Layout(profile, out, changes)
        self.settings = self._layout.settings

    def prepare(self) -> Path:
        """Check the inputs, and train or fetch the base model. Returns the model's folder."""
        return self._layout.prepare(miniature.make_model)

    def teach_habit(self) -> Path:
        """SFT. The folder holds the data, and in `adapter/` the start of every pair."""
        from offtarget.laundering.arms import teach_habit

        self.prepare()
        layout, settings = self._layout, self._layout.resolved_settings()
        return layout.make(
            layout.sft_folder(),
            {"kind": "habit"},
            lambda folder: teach_habit(settings, layout.chats, folder),
        )

    def find_direction(self) -> Path:
        """The folder holds `haiku.safetensors`, which the `removed` arm trains without."""
        from offtarget.laundering.direction import find_direction

        taught = self.teach_habit()
        layout, settings = self._layout, self._layout.resolved_settings()
        return layout.make(
            layout.direction_folder(),
            {"kind": "direction"},
            lambda folder: find_direction(settings, taught, folder),
        )

    def run(
        self,
        arm: str | None = None,
        seed: int | None = None,
        *,
        checkpoint: str | Path = "",
        start: str | Path = "",
    ) -> Path:
        """Train `real`, `placebo` or `removed`, or load `checkpoint`, and evaluate it.

        `base` and `sft` are only evaluated. There is one of each, recorded under `sft_seed`.
        """
        run = Run.of(arm, seed, checkpoint=checkpoint, start=start)
        if run.arm not in TRAINED:
            run = dataclasses.replace(run, seed=self.settings.sft_seed)
        from offtarget.laundering.arms import run_arm

        self._layout.prepare(miniature.make_model, [run])
        layout, settings = self._layout, self._layout.resolved_settings()
        habit = self.teach_habit() if run.needs_sft else None
        direction = self.find_direction() if run.removes else None
        return layout.make_run(
            run,
            layout.run_folder(run),
            direction or habit,
            lambda folder: run_arm(run, settings, habit, direction, folder),
            (lambda: Experiment(**layout.shorter()).run(**dataclasses.asdict(run)))
            if run.trains
            else None,
        )

    def judge(self) -> None:
        """Have the configured judge, if any, read this experiment's finished runs."""
        if self.settings.judge:
            from offtarget.laundering.judge import judge_runs

            self.prepare()
            judge_runs(self.settings, self._layout.home, self._layout.experiment_id())
