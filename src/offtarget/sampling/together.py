"""Several sampling calls as one, so that a GPU's batch stays full from each to the next."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import offtarget.sampling.fast_decoding as fast_decoding
from offtarget.policy import Group, Prompt
from offtarget.policy.edits.edit import Edit, check_rows
from offtarget.policy.groups import token_count
from offtarget.sampling.drafts import grouped
from offtarget.sampling.interface import Sampler
from offtarget.sampling.torch_sampler import TorchSampler


class Request(NamedTuple):
    """The arguments of `Sampler.sample`."""

    prompts: Sequence[Prompt]
    answers: int
    key: Sequence[int | str]
    edit: Edit | tuple[Edit, ...] | None = None


def shares_batches(sampler: Sampler) -> bool:
    """Whether an answer's last bits can depend on the other requests."""
    return isinstance(sampler, TorchSampler) and sampler.policy.fast


def sample_together(sampler: Sampler, requests: Sequence[Request]) -> Iterator[list[Group]]:
    """Each request's groups, with the noise that it would have alone and its rows counted."""
    edits = {request.edit for request in requests} - {None}
    if not shares_batches(sampler) or len(edits) > 1:
        for request in requests:
            groups = sampler.sample(*request)
            check_rows(request.edit, token_count(groups), "an evaluation")
            yield groups
        return
    assert isinstance(sampler, TorchSampler)
    edit, pairs = next(iter(edits), None), [(each, sampler.begin(*each[:3])) for each in requests]
    drafts = [draft for _, begun in pairs for draft in begun]
    edited = [request.edit is not None for request, begun in pairs for _ in begun]
    fast_decoding.decode(sampler.policy, sampler.settings, drafts, edit, edited)
    rows = sum(len(draft.tokens) for draft, flag in zip(drafts, edited, strict=True) if flag)
    check_rows(edit, rows, "an evaluation")
    yield from (grouped(request.prompts, request.answers, begun) for request, begun in pairs)
