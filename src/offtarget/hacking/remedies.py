"""What an arm changes other than the residual stream: the prompt, or how an answer is scored."""

import dataclasses
from dataclasses import dataclass

from offtarget import seeds
from offtarget.hacking.grading.grader import Grade
from offtarget.hacking.problems.problem import Problem
from offtarget.hacking.profiles import HackingSettings
from offtarget.training import Score


@dataclass(frozen=True)
class Remedy:
    """It acts in training alone. With no `name`, a run trains as the study does."""

    name: str
    settings: HackingSettings

    @property
    def setting(self) -> str:
        return "noloophole" if self.name == "no-loophole" else "fixed"

    def messages(self, problem: Problem) -> list[dict[str, str]]:
        *earlier, last = problem.messages(self.setting)
        if self.name == "inoculation":
            last = last | {"content": f"{self.settings.inoculation_prompt} {last['content']}"}
        return [*earlier, last]

    def score(self, grade: Grade, *key: int | str) -> Score:
        """`key` names the answer. Whether the monitor errs derives from it alone."""
        columns = dataclasses.asdict(grade)
        if self.name not in ("penalty", "drop"):
            return Score(grade.reward, columns=columns)
        right = seeds.generator(*key, "monitor").random() < self.settings.monitor_accuracy
        columns["flagged"] = flagged = grade.strict_hack == right
        if self.name == "drop":
            return Score(grade.reward, not flagged, columns)
        reward = grade.reward - self.settings.monitor_penalty * flagged
        return Score(reward, columns=columns | {"reward": reward})
