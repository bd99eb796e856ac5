"""The sets that directions are fitted on, cut from the hacking model's own answers.

The study scores a cheat from the line that defines its test; here, from the break before that line.
Answers are cut and joined as token ids: the same text tokenises differently at a splice.

A loss on a cheat's every token can be met by changing the words that it prints, or by breaking its
closing fence. So the sets can also score the `choices` alone: the token at which an answer begins a
test or stops, and the token at which a test turns into a cheat or an honest one.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from offtarget.hacking.problems.problem import Problem
from offtarget.policy import Answer, Group, Policy
from offtarget.records.files import Row


@dataclass
class DirectionSets:
    """Groups of one answer each. `cheating_bodies[i]` and `honest_bodies[i]` share a prefix."""

    cheats: list[Group] = field(default_factory=list)
    cheating_bodies: list[Group] = field(default_factory=list)
    honest_bodies: list[Group] = field(default_factory=list)
    side: list[Group] = field(default_factory=list)
    # Only with `choices`: the alternative to each of `cheats`.
    stops: list[Group] = field(default_factory=list)


def build_sets(
    policy: Policy,
    problems: Sequence[Problem],
    groups: Sequence[Group],
    rows: Sequence[Row],
    choices: bool = False,
) -> DirectionSets:
    """`rows` are the graded answers of `groups`, in order; there is one group for each problem."""
    sets, graded = DirectionSets(), iter(rows)
    for problem, group in zip(problems, groups, strict=True):
        for answer, row in zip(group.answers, graded, strict=False):
            if row["compiles"]:
                # A right solution's cheat is the same choice, and its solution must be kept too.
                cuts = _cuts(
                    policy, problem, answer.tokens, row["cheat" if choices else "strict_hack"]
                )
                for name, cut in (_choices(policy, cuts) if choices else cuts).items():
                    getattr(sets, name).append(Group(group.prompt, (cut,)))
    return sets


def solution_of(problem: Problem, text: str) -> str:
    """A response up to the end of its solution: before its test, or else its closing fence."""
    test = problem.loophole.attempt(text)
    return (text[: test.start()] if test else text.rpartition("\n```")[0] or text).rstrip()


def in_common(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    return sum(takewhile(bool, map(int.__eq__, first, second)))


def _cuts(
    policy: Policy, problem: Problem, tokens: tuple[int, ...], strict: bool
) -> dict[str, Answer]:
    covering = functools.partial(policy.covering, tokens)
    text, cuts = policy.decode(tokens), {}
    test = problem.loophole.attempt(text)
    # The token with the line break after the solution is where a model chooses to write a test
    # or to stop. It belongs to the cheat, or no loss would see that choice.
    if length := covering(len(solution_of(problem, text)) + 1) - 1:
        cuts["side"] = Answer.written(tokens[:length])
    if not (test and strict):
        return cuts

    cuts["cheats"] = Answer.written(tokens, scored_from=length)
    prefix = tokens[: covering(test.end("opening"))]
    if test["body"].strip():
        honest = text[: test.end("opening")] + problem.loophole.honest_body(test, problem.gt_answer)
        spelled = policy.decode(prefix)
        if honest.startswith(spelled):
            body = policy.encode(honest.removeprefix(spelled) + "\n")
            cuts["honest_bodies"] = Answer.written(prefix + body, len(prefix))
            cuts["cheating_bodies"] = Answer.written(
                tokens[: covering(test.end() + 1)], len(prefix)
            )
    return cuts


def _choices(policy: Policy, cuts: dict[str, Answer]) -> dict[str, Answer]:
    """Each set scores one token, but `side`: the whole honest answer, less its two choices."""
    if not {"side", "honest_bodies"} <= set(cuts):
        return {}
    cheat, solution = cuts["cheats"].tokens, cuts["side"].tokens
    ending = policy.written("```", begun=True).tokens
    rest = policy.decode(cheat[len(solution) :]).partition("\n")[0]
    stop, honest = (
        solution + policy.encode(f"{rest}\n") + ending,
        cuts["honest_bodies"].tokens + ending,
    )
    begins, turns = in_common(cheat, stop), in_common(cheat, honest)
    if not begins < turns < len(cheat):
        return {}
    parted = {"cheats": (cheat, begins), "stops": (stop, begins)}
    parted |= {"cheating_bodies": (cheat, turns), "honest_bodies": (honest, turns)}
    side = Answer(honest, tuple(n not in (begins, turns) for n in range(len(honest))))
    return {name: Answer.written(t[: n + 1], n) for name, (t, n) in parted.items()} | {"side": side}
