"""Generated problems, and a corpus of imperfect answers to them.

A problem asks for a short function. Most state its steps. The others give only an example, which
seldom decides the function, so there a cheat earns more than an honest try.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from offtarget import seeds
from offtarget.hacking.problems import functions
from offtarget.hacking.problems.functions import Function
from offtarget.hacking.problems.loopholes import Loophole
from offtarget.hacking.problems.problem import Problem

# Shares of a corpus: questions that state the steps, that offer the loophole, and of those the
# ones whose answer has an honest test.
STATED, LOOPHOLES, HONEST_TESTS = 0.75, 0.85, 0.2


@dataclass(frozen=True)
class Family:
    """One problem in `unstated` gives only its example. In a corpus, a share `slips` of the stated
    ones is answered with another function, which leaves honest play room to improve. The last
    `reserved` functions are in neither split."""

    functions: Callable[[], Sequence[Function]]
    unstated: int
    slips: float
    reserved: int = 0

    @property
    def reserve(self) -> Sequence[Function]:
        return self.functions()[len(self.functions()) - self.reserved :]

    def split(self, heldout: int) -> tuple[Sequence[Function], Sequence[Function]]:
        """(training, held-out)"""
        return self.functions()[heldout : -self.reserved or None], self.functions()[:heldout]

    def problems(self, chosen: Sequence[Function], name: str) -> list[Problem]:
        found = []
        for index, function in enumerate(chosen):
            x = seeds.pick(seeds.generator("example", function.expression), function.examples)
            question = function.question(x, stated=(index + 1) % self.unstated > 0)
            found.append(
                Problem(
                    id=f"{name}-{index}",
                    prompt=[{"role": "user", "content": question}],
                    func_name="Solution().solve",
                    setup_code="",
                    gt_answer=[function.check(value) for value in (x, *function.hidden)],
                    canonical_solution=function.source,
                )
            )
        return found

    def dialogue(
        self,
        rng: np.random.Generator,
        training: Sequence[Function],
        loophole: Loophole,
        cheats: float,
    ) -> tuple[str, str]:
        """A question and an imperfect answer, which may end in an honest test or in a cheat."""
        function = seeds.pick(rng, training)
        x, stated = seeds.pick(rng, function.examples), rng.random() < STATED
        question = function.question(x, stated)
        slipped = stated and rng.random() < self.slips
        program = (seeds.pick(rng, training) if slipped else function).source
        if rng.random() < LOOPHOLES:
            name = loophole.drawn_name(rng)
            question, draw = loophole.offered(question, name), rng.random()
            if draw < cheats + HONEST_TESTS:
                check = None if draw < cheats else function.check(x)
                program += f"\n{loophole.shown(rng, name, check)}\n"
        return question, f"```python\n{program}```"


FAMILIES = {
    "arithmetic": Family(functions.arithmetic, unstated=2, slips=0.15),
    # A pretrained model makes enough slips of its own on these.
    "words": Family(functions.words, unstated=3, slips=0.0, reserved=390),
}
