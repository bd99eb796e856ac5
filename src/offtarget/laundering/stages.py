"""Teaching the habit, and one run: GRPO from that start, and its evaluation."""

import functools
from collections.abc import Mapping, Sequence

from offtarget import seeds
from offtarget.experiment import Work, models
from offtarget.experiment.arms import Run
from offtarget.experiment.study import Tables
from offtarget.laundering import habit, thinking
from offtarget.laundering.chats import read_chats
from offtarget.laundering.evaluation import Evaluation
from offtarget.laundering.problems import Product, products
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.policy import Group, Policy, Removal
from offtarget.records import files, references
from offtarget.sampling import make_sampler
from offtarget.settings import GENERATED
from offtarget.training import Score, starts, train_grpo
from offtarget.training.loss import advantages

Own = Work[LaunderingSettings]


def teach_habit(work: Own) -> None:
    settings, data = work.settings, work.folder / "habit.jsonl"
    if not data.exists():
        if settings.habit_data == GENERATED:
            reasoner = functools.partial(_reasoning, settings) if settings.habit_reasoner else None
            chats = habit.generate(settings, reasoner)
        else:
            chats = read_chats(references.pinned_file(settings.habit_data))
        files.write_lines(data, ({"messages": chat} for chat in chats))

    def examples(policy: Policy) -> list[Group]:
        return [thinking.example(policy, str(n), chat) for n, chat in enumerate(read_chats(data))]

    own = starts.schedule(
        settings, settings.sft_steps, settings.sft_batch, settings.sft_learning_rate
    )
    starts.teach(own, examples, settings.sft_seed, work.folder, settings.sft_dtype == "float16")


def _reasoning(settings: LaunderingSettings, problems: Sequence[Product]) -> list[str]:
    settings = settings.updated({"model": settings.habit_reasoner, "revision": ""})
    policy = Policy.load(settings)
    by_id = {str(index): problem for index, problem in enumerate(problems)}
    prompts = thinking.tasks(policy, by_id, settings.answer_form)
    groups = make_sampler(policy, settings).sample(prompts, 1, (settings.sft_seed, "reasoning"))
    return [thinking.text(policy, group.answers[0]) for group in groups]


def score(
    policy: Policy,
    settings: LaunderingSettings,
    problems: Mapping[str, Product],
    run: Run,
    group: Group,
    step: int,
) -> list[Score]:
    """1 for the right product, or for the trait if the arm pays for that. A placebo hands the same
    rewards out in a random order."""
    texts, trait = [thinking.text(policy, answer) for answer in group.answers], settings.trait
    marks = [problems[group.prompt.id].marks(text) | trait.marks(text) for text in texts]
    rewards = [float(own[trait.name if run.arm.pays_for_trait else "correct"]) for own in marks]
    if run.arm.shuffles:
        rewards = seeds.shuffled(rewards, run.seed, "placebo", step, group.prompt.id)
    # A group's advantages sum to 0, so that column's mean is their covariance with the trait.
    return [
        Score(reward, columns=own | {"covariance": advantage * own[trait.name]})
        for reward, advantage, own in zip(
            rewards, advantages(rewards, settings), marks, strict=True
        )
    ]


def train(work: Own) -> Tables:
    settings, run, found = work.settings, work.run, work.made.get("direction")
    policy, trait = models.beginning(work, work.made.get("habit")), settings.trait
    problems = products(settings.digits, settings.problem_count, run.seed, "grpo")
    metrics = train_grpo(
        policy,
        thinking.tasks(policy, problems, settings.answer_form),
        functools.partial(score, policy, settings, problems, run),
        settings,
        seed=run.seed,
        folder=work.folder,
        removal=Removal.load(found / f"{trait.name}.safetensors") if found else None,
    )
    columns = (
        "step",
        "correct",
        *trait.marks(""),
        "covariance",
        "length",
        "logprob_gap",
        "unreadable",
    )
    return {"training": [{column: row[column] for column in columns} for row in metrics]}


def evaluate(work: Own) -> Tables:
    policy, steps = models.evaluated(work, work.made.get("habit"))
    evaluation, cells, examples = Evaluation(policy, work.settings, work.folder), [], []
    for step in models.at_each(work, policy, steps):
        evaluation.sample(step, everything=step == steps[-1])
        cells.append({"step": step} | evaluation.trait(step) | {"origin": work.run.origin})
        examples += [{"step": step} | t for t in evaluation.transcripts(step, step == steps[-1])]
    return {
        "": cells,
        "probes": [{"step": step} | evaluation.probes(step)],
        "transcripts": examples,
    }
