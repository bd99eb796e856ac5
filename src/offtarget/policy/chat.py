"""What a tokenizer's chat template says: a prompt's text, and the token that ends a turn."""

import contextlib
import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from offtarget.errors import OfftargetError, first_line

# A template that prints today's date prints this one, so that a run can resume and replay.
_TODAY = datetime.datetime(2025, 1, 1)
_MARK = "Xyzzy"


def render(tokenizer: Any, messages: Sequence[Mapping[str, str]], **options: bool) -> str:
    if not tokenizer.chat_template:
        raise OfftargetError("the model's tokenizer has no chat template: use a chat model")
    others = [message for message in messages if message.get("role") != "system"]
    fix = "put the system message's text in the user's" if len(others) < len(messages) else ""
    try:
        text = tokenizer.apply_chat_template(
            list(messages), tokenize=False, strftime_now=_TODAY.strftime, **options
        )
    except TemplateError as error:
        raise OfftargetError(
            f"the model's chat template refuses the messages ({first_line(error)}): "
            + (fix or "change them, or use another model")
        ) from error
    lost = any(str(m["content"]).strip() not in text for m in messages if m not in others)
    if lost and text == render(tokenizer, others, **options):
        raise OfftargetError(f"the model's chat template leaves out the system role: {fix}")
    return text


def end_of_turn(tokenizer: Any) -> int | None:
    """The first marker that the template puts after an answer, or else the tokenizer's own end."""
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
    with contextlib.suppress(OfftargetError):
        after = render(tokenizer, chat).partition(_MARK)[2]
        markers = tokenizer.added_tokens_decoder
        for token in tokenizer.encode(after, add_special_tokens=False):
            if token in markers and markers[token].content.strip():
                return token
    return tokenizer.eos_token_id


def stop_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    tokens = {end_of_turn(tokenizer)}
    for source in (model.generation_config, model.config.get_text_config(), tokenizer):
        named = getattr(source, "eos_token_id", None)
        tokens.update([named] if isinstance(named, int) else named or [])
    return frozenset(token for token in tokens if token is not None)
