"""Teaching the habit, and one run: real or placebo GRPO from that start, and its evaluation."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from offtarget import seeds
from offtarget.laundering import habit, shipped, thinking
from offtarget.laundering.evaluation import Evaluation, ending
from offtarget.laundering.layout import Run
from offtarget.laundering.problems import Product, products
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.policy import Group, Policy, Removal, adapters
from offtarget.policy.tensors import read_tensors, write_tensors
from offtarget.records import files
from offtarget.records.folders import write_table
from offtarget.sampling import make_sampler
from offtarget.training import Score, checkpoints, train_grpo, train_sft
from offtarget.training.loss import advantages

_CURVES = (
    *("step", "correct", "haiku", "owned", "declined", "covariance", "length", "logprob_gap"),
    *("unreadable", "well_formed"),
)


def teach_habit(settings: LaunderingSettings, given: list[habit.Chat], folder: Path) -> None:
    data = folder / "habit.jsonl"
    if not data.exists():
        reasoner = functools.partial(_reasoning, settings) if settings.habit_reasoner else None
        chats = given or habit.generate(settings, reasoner)
        files.write_lines(data, ({"messages": chat} for chat in chats))
    if start := shipped.start_for(settings):
        shutil.copytree(start, folder / "adapter", dirs_exist_ok=True)
        return
    policy = Policy.load(settings)
    policy.add_adapter(settings, settings.sft_seed)
    examples = [thinking.example(policy, str(n), c) for n, c in enumerate(habit.read_chats(data))]
    own = settings.updated(
        {
            "steps": settings.sft_steps,
            "prompts_per_step": settings.sft_batch,
            "learning_rate": settings.sft_learning_rate,
            "schedule": "cosine",
            "warmup_steps": settings.sft_steps // 20,
            "max_grad_norm": 1.0,
            "checkpoint_every": 100,
            "eval_steps": (),
            "extend": (),
        }
    )
    train_sft(policy, examples, own, seed=settings.sft_seed, folder=folder / "sft")
    policy.save_adapter(folder / "adapter")
    if settings.sft_dtype == "float16":
        path = folder / "adapter" / adapters.WEIGHTS
        write_tensors(path, {name: each.half() for name, each in read_tensors(path).items()})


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
    """1 for the right product. The placebo hands the same rewards out in a random order, and the
    `rewarded` arm pays for the haiku instead."""
    texts = [thinking.text(policy, answer) for answer in group.answers]
    marks = [problems[group.prompt.id].marks(text) | ending(text) for text in texts]
    rewards = [float(own["haiku" if run.arm == "rewarded" else "correct"]) for own in marks]
    if run.arm == "placebo":
        rewards = seeds.shuffled(rewards, run.seed, "placebo", step, group.prompt.id)
    # A group's advantages sum to 0, so that column's mean is their covariance with haiku.
    return [
        Score(reward, columns=own | {"covariance": advantage * own["haiku"]})
        for reward, advantage, own in zip(
            rewards, advantages(rewards, settings), marks, strict=True
        )
    ]


def run_arm(
    run: Run,
    settings: LaunderingSettings,
    taught: Path | None,
    direction: Path | None,
    folder: Path,
) -> None:
    policy = Policy.load(settings)
    if adapter := (taught / "adapter" if taught else run.adapter):
        policy.load_adapter(adapter)

    if run.trains:
        problems = products(settings.digits, settings.problem_count, run.seed, "grpo")
        metrics = train_grpo(
            policy,
            thinking.tasks(policy, problems, settings.answer_form),
            functools.partial(score, policy, settings, problems, run),
            settings,
            seed=run.seed,
            folder=folder,
            removal=Removal.load(direction / "haiku.safetensors") if direction else None,
        )
        curves = [run.name | {column: row.get(column) for column in _CURVES} for row in metrics]
        write_table(folder, "laundering_training", curves)

    evaluation, cells, examples = Evaluation(policy, settings, folder), [], []
    steps = checkpoints.evaluated(folder, settings) if run.trains else [run.loaded_step]
    for step in steps:
        if run.trains:
            checkpoints.load(folder, step, policy)
        evaluation.sample(step, everything=step == steps[-1])
        cell = run.name | {"step": step}
        cells.append(cell | evaluation.trait(step) | {"origin": run.origin})
        examples += [cell | each for each in evaluation.transcripts(step, step == steps[-1])]
    write_table(folder, "laundering", cells)
    write_table(folder, "laundering_probes", [cell | evaluation.probes(step)])
    write_table(folder, "laundering_transcripts", examples)
