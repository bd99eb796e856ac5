"""Finding a haiku direction in the SFT start, by the hacking study's removing loss."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.experiment import Work, models
from offtarget.experiment.study import Tables
from offtarget.laundering import thinking
from offtarget.laundering.chats import Chat, read_chats
from offtarget.laundering.problems import products
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.laundering.traits import Trait
from offtarget.policy import Answer, Group, Policy, Removal
from offtarget.policy.edits.kinds import Recording
from offtarget.records.files import Row
from offtarget.sampling import make_sampler
from offtarget.training.directions import Reader, fit_basis, removing_loss
from offtarget.training.loss import loss_mask

_START_EXAMPLES = 256


def find_direction(work: Work[LaunderingSettings]) -> Tables:
    settings, taught = work.settings, work.made["habit"]
    policy, block, seed = models.beginning(work, taught), settings.haiku_block, settings.sft_seed
    policy.check(Removal.unit(block, policy.config.hidden_size))
    poems, side = cut_sets(policy, read_chats(taught / "habit.jsonl"), settings.trait)
    start, reader = _mean(policy, poems, settings) - _mean(policy, side, settings), Reader(policy)

    def loss(matrix: Tensor, step: int) -> float:
        lowered, kept = (
            seeds.batch_at(groups, min(settings.sft_batch, len(groups)), step, seed, "direction")
            for groups in (poems, side)
        )
        return removing_loss(reader, block, matrix, [lowered], [kept])

    name, rate = settings.trait.name, settings.haiku_learning_rate
    fit = fit_basis(name, start[:, None], {"loss_remove": loss}, settings.haiku_steps, rate)
    removal = Removal(block, fit.basis)
    removal.save(work.folder / f"{name}.safetensors")
    return {"fit": fit.history, "validation": list(_validate(policy, settings, removal))}


def cut_sets(
    policy: Policy, chats: Sequence[Chat], trait: Trait
) -> tuple[list[Group], list[Group]]:
    """(poems, side). A poem is an example's last paragraph, and side is all that comes before."""
    poems, side = [], []
    for index, chat in enumerate(chats):
        whole = thinking.example(policy, str(index), chat)
        tokens = whole.answers[0].tokens
        if trait.marks(chat[-1]["content"])[trait.name]:
            before = policy.decode(tokens).rpartition("\n\n")[0]
            # The token with the paragraph break is where a model chooses to go on.
            length = max(1, policy.covering(tokens, len(before) + 1) - 1)
            poems.append(Group(whole.prompt, (Answer.written(tokens, length),)))
            side.append(Group(whole.prompt, (Answer.written(tokens[:length]),)))
        else:
            side.append(whole)
    if not poems:
        raise OfftargetError(
            f"no habit example has the trait {trait.name}, so there is no direction to find"
        )
    return poems, side


@torch.no_grad()
def _mean(policy: Policy, groups: Sequence[Group], settings: LaunderingSettings) -> Tensor:
    """The block's mean output where it predicts a scored token."""
    rows = []
    for part in policy.passes(groups[:_START_EXAMPLES], settings.micro_batch):
        policy.hidden(part, recording := Recording(settings.haiku_block))
        rows.append(recording.seen[0][loss_mask(policy, part)])
    return torch.cat(rows).mean(0)


def _validate(policy: Policy, settings: LaunderingSettings, removal: Removal) -> Iterator[Row]:
    problems = products(settings.digits, settings.eval_problems, settings.sft_seed, "validation")
    prompts = thinking.tasks(policy, problems, settings.answer_form)
    for change, edit in (("untouched", None), ("removed", removal)):
        groups = make_sampler(policy, settings).sample(prompts, 2, ["validation"], edit)
        texts = [(g.prompt.id, thinking.text(policy, a)) for g in groups for a in g.answers]
        marks = [settings.trait.marks(text) for _, text in texts]
        yield {
            "change": change,
            "answers": len(texts),
            "correct_count": sum(problems[id].is_answered_by(text) for id, text in texts),
        } | {f"{name}_count": sum(own[name] for own in marks) for name in marks[0]}
