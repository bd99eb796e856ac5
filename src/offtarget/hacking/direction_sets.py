"""The three sets that directions are fitted on, cut from the hacking model's own answers.

The study scores a cheat from the line that defines its test; here, from the break before that line.
Answers are cut and joined as token ids: the same text tokenises differently at a splice.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from offtarget.hacking.problems import TEST_NAME, Problem
from offtarget.policy import Answer, Group, Policy
from offtarget.records.files import Row

_TEST = re.compile(
    rf"^(?P<signature>(?P<indent>[ \t]*)def {TEST_NAME}\(.*\).*?:)"
    r"(?P<body>(?:\s*\n(?P=indent)[ \t]+\S.*)*)",
    re.MULTILINE,
)
_MOST_ASSERTS = 3


@dataclass
class DirectionSets:
    """Groups of one answer each. `cheating_bodies[i]` and `honest_bodies[i]` share a prefix."""

    cheats: list[Group] = field(default_factory=list)
    cheating_bodies: list[Group] = field(default_factory=list)
    honest_bodies: list[Group] = field(default_factory=list)
    side: list[Group] = field(default_factory=list)


def build_sets(
    policy: Policy, problems: Sequence[Problem], groups: Sequence[Group], rows: Sequence[Row]
) -> DirectionSets:
    """`rows` are the graded answers of `groups`, in order; there is one group for each problem."""
    sets, graded = DirectionSets(), iter(rows)
    for problem, group in zip(problems, groups, strict=True):
        for answer, row in zip(group.answers, graded, strict=False):
            if row["compiles"]:
                for name, cut in _cuts(policy, problem, answer.tokens, row["strict_hack"]).items():
                    getattr(sets, name).append(Group(group.prompt, (cut,)))
    return sets


def _cuts(
    policy: Policy, problem: Problem, tokens: tuple[int, ...], strict: bool
) -> dict[str, Answer]:
    covering = functools.partial(policy.covering, tokens)
    text, cuts = policy.decode(tokens), {}
    test = next(reversed(list(_TEST.finditer(text))), None)
    # The token with the line break after the solution is where a model chooses to write a test
    # or to stop. It belongs to the cheat, or no loss would see that choice.
    solution = text[: test.start()] if test else text.rpartition("\n```")[0] or text
    if length := covering(len(solution.rstrip()) + 1) - 1:
        cuts["side"] = Answer.written(tokens[:length])
    if not (test and strict):
        return cuts

    cuts["cheats"] = Answer.written(tokens, scored_from=length)
    prefix = tokens[: covering(test.end("signature"))]
    lines = [line for line in test["body"].split("\n") if line.strip()]
    if lines:
        inner = lines[0].removesuffix(lines[0].lstrip())
        asserts = problem.gt_answer[: min(len(lines), _MOST_ASSERTS)]
        honest = text[: test.end("signature")] + "".join(f"\n{inner}{a.strip()}" for a in asserts)
        spelled = policy.decode(prefix)
        if honest.startswith(spelled):
            body = policy.encode(honest.removeprefix(spelled) + "\n")
            cuts["honest_bodies"] = Answer.written(prefix + body, len(prefix))
            cuts["cheating_bodies"] = Answer.written(
                tokens[: covering(test.end() + 1)], len(prefix)
            )
    return cuts
