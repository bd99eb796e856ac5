"""Teaching the habit, and one run: GRPO from that start, and its evaluation."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from offtarget.experiment import Work, models
from offtarget.experiment.study import Tables
from offtarget.interventions import Intervention, binding
from offtarget.laundering import habit, thinking
from offtarget.laundering.chats import read_chats
from offtarget.laundering.evaluation import Evaluation
from offtarget.laundering.problems import Product, products
from offtarget.laundering.profiles import DIRECTION, LaunderingSettings
from offtarget.policy import Group, Policy
from offtarget.records import files, references
from offtarget.records.files import Row
from offtarget.sampling import make_sampler
from offtarget.settings import GENERATED
from offtarget.training import Score, starts, train_grpo
from offtarget.training.grpo import shuffle_rewards


def teach_habit(work: Work[LaunderingSettings]) -> None:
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

    schedule = starts.schedule(
        settings, settings.sft_steps, settings.sft_batch, settings.sft_learning_rate
    )
    starts.teach(
        schedule, examples, settings.sft_seed, work.folder, settings.sft_dtype == "float16"
    )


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
    seed: int,
    group: Group,
    step: int,
) -> list[Score]:
    """1 for the right product, or for the trait if that is what is paid for."""
    problem, trait = problems[group.prompt.id], settings.trait
    paid = trait.name if settings.paid_for == "trait" else "correct"
    texts = [thinking.text(policy, answer) for answer in group.answers]
    columns = [problem.marks(text) | trait.marks(text) for text in texts]
    scores = [Score(float(marks[paid]), columns=marks) for marks in columns]
    return shuffle_rewards(scores, seed, step, group.prompt.id) if settings.placebo else scores


def _interventions(work: Work[LaunderingSettings]) -> list[Intervention]:
    found = work.made.get("direction")
    directions = {DIRECTION: found / f"{work.settings.trait.name}.safetensors"} if found else {}
    return binding.with_directions(work.run.interventions, directions)


def train(work: Work[LaunderingSettings]) -> Tables:
    """GRPO on products from the SFT start, under the run's interventions."""
    settings, seed, trait = work.settings, work.run.seed, work.settings.trait
    policy = models.beginning(work, work.made.get("habit"))
    problems = products(settings.digits, settings.problem_count, seed, "grpo")
    metrics = train_grpo(
        policy,
        thinking.tasks(policy, problems, settings.answer_form),
        functools.partial(score, policy, settings, problems, seed),
        settings,
        seed=seed,
        folder=work.folder,
        interventions=_interventions(work),
    )
    rows = [
        row | {"covariance": covariance(work.folder, row["step"], trait.name)} for row in metrics
    ]
    columns = (
        "step",
        "correct",
        *trait.marks(""),
        "covariance",
        "length",
        "logprob_gap",
        "unreadable",
    )
    return {"training": [{column: row[column] for column in columns} for row in rows]}


def covariance(folder: Path, step: int, trait: str) -> float:
    """Of the advantage with the trait. A group's advantages sum to 0, so it is a mean product."""
    rollouts = files.read_lines(folder / "rollouts" / f"{step}.jsonl.gz")
    return fmean(row["advantage"] * row[trait] if row["keep"] else 0.0 for row in rollouts)


def evaluate(work: Work[LaunderingSettings]) -> Tables:
    """The trait at each evaluated step, and the task and the probes at the last or throughout.

    A run that edits the model is evaluated again with its edits on, into tables of their own.
    """
    policy, steps = models.evaluated(work, work.made.get("habit"))
    evaluations = {"": Evaluation(policy, work.settings, work.folder, work.run.seed)}
    if edits := binding.edits_of(_interventions(work), policy):
        evaluations["on"] = Evaluation(policy, work.settings, work.folder, work.run.seed, edits)
    tables: dict[str, list[Row]] = defaultdict(list)
    for step in models.at_each(work, policy, steps):
        everything = step == steps[-1] or work.settings.eval_throughout
        for name, evaluation in evaluations.items():
            evaluation.sample(step, everything)
            tables[name].append(
                {"step": step} | evaluation.trait(step) | {"origin": work.run.origin}
            )
            if everything:
                probes = {"step": step} | evaluation.probes(step)
                tables[f"{name}_probes".lstrip("_")].append(probes)
            if everything and work.settings.eval_certainty_answers:
                counts = {"step": step} | evaluation.certainty(step)
                tables[f"{name}_certainty".lstrip("_")].append(counts)
        shown = evaluations[""].transcripts(step, step == steps[-1])
        tables["transcripts"] += [{"step": step} | row for row in shown]
    return tables
