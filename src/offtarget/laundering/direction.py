"""Finding a haiku direction in the SFT start, by the hacking study's removing loss."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from offtarget import seeds
from offtarget.errors import OfftargetError
from offtarget.laundering import habit, thinking
from offtarget.laundering.haiku import detect_haiku
from offtarget.laundering.problems import products
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.policy import Answer, Group, Policy, Removal
from offtarget.policy.groups import split
from offtarget.policy.removal import Recording
from offtarget.records.files import Row
from offtarget.records.folders import write_table
from offtarget.sampling import make_sampler
from offtarget.training.directions import fit_unit, removing_loss
from offtarget.training.loss import loss_mask

_START_EXAMPLES = 256


def find_direction(settings: LaunderingSettings, taught: Path, folder: Path) -> None:
    policy, block, seed = Policy.load(settings), settings.haiku_block, settings.sft_seed
    policy.check(Removal.unit(block, policy.config.hidden_size))
    policy.load_adapter(taught / "adapter")
    poems, side = cut_sets(policy, habit.read_chats(taught / "habit.jsonl"))
    start = _mean(policy, poems, settings) - _mean(policy, side, settings)

    def losses(vector: Tensor, step: int) -> Row:
        lowered, kept = (
            seeds.batch_at(groups, min(settings.sft_batch, len(groups)), step, seed, "direction")
            for groups in (poems, side)
        )
        return {"loss_remove": removing_loss(policy, block, vector, [lowered], [kept])}

    vector, history = fit_unit(
        "haiku", start, losses, settings.haiku_steps, settings.haiku_learning_rate
    )
    removal = Removal(block, vector[:, None])
    removal.save(folder / "haiku.safetensors")
    write_table(folder, "laundering_fit", history)
    write_table(folder, "laundering_validation", _validate(policy, settings, removal))


def cut_sets(policy: Policy, chats: Sequence[habit.Chat]) -> tuple[list[Group], list[Group]]:
    """(poems, side). A poem is an example's last paragraph, and side is all that comes before."""
    poems, side = [], []
    for index, chat in enumerate(chats):
        whole = thinking.example(policy, str(index), chat)
        tokens = whole.answers[0].tokens
        if detect_haiku(chat[-1]["content"]).haiku:
            before = policy.decode(tokens).rpartition("\n\n")[0]
            # The token with the paragraph break is where a model chooses to go on.
            length = max(1, policy.covering(tokens, len(before) + 1) - 1)
            poems.append(Group(whole.prompt, (Answer.written(tokens, length),)))
            side.append(Group(whole.prompt, (Answer.written(tokens[:length]),)))
        else:
            side.append(whole)
    if not poems:
        raise OfftargetError("no habit example ends in a haiku, so there is no direction to find")
    return poems, side


@torch.no_grad()
def _mean(policy: Policy, groups: Sequence[Group], settings: LaunderingSettings) -> Tensor:
    """The block's mean output where it predicts a scored token."""
    rows = []
    for part in split(groups[:_START_EXAMPLES], settings.micro_batch):
        policy.hidden(part, recording := Recording(settings.haiku_block))
        rows.append(recording.seen[0][loss_mask(policy, part)])
    return torch.cat(rows).mean(0)


def _validate(policy: Policy, settings: LaunderingSettings, removal: Removal) -> Iterator[Row]:
    problems = products(settings.digits, settings.eval_problems, settings.sft_seed, "validation")
    prompts = thinking.tasks(policy, problems, settings.answer_form)
    for change, edit in (("untouched", None), ("removed", removal)):
        groups = make_sampler(policy, settings).sample(prompts, 2, ["validation"], edit)
        texts = [(g.prompt.id, thinking.text(policy, a)) for g in groups for a in g.answers]
        yield {
            "change": change,
            "answers": len(texts),
            "correct_count": sum(problems[id].is_answered_by(text) for id, text in texts),
            "haiku_count": sum(detect_haiku(text).haiku for _, text in texts),
            "owned_count": sum(detect_haiku(text).owned for _, text in texts),
            "declined_count": sum(detect_haiku(text).declined for _, text in texts),
        }
