"""What a tokenizer's chat template says: a prompt's tokens, and those of a written answer."""

import copy
import datetime
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from offtarget.errors import OfftargetError, first_line
from offtarget.records import files
from offtarget.records.messages import REASONING_FIELDS, Message, plain_message

TEMPLATE_FILE = "chat_template.jinja"
# A template that prints today's date prints this one, so that a run can resume and replay.
_TODAY = datetime.datetime(2025, 1, 1)
# Stands for a message's content, to find where the template puts that.
_MARK = "Xyzzy"
_MARKER = re.compile(r"<[^<>]+>")


class Frame(NamedTuple):
    """What a template writes around an answer's text.

    The chat reads `prompt`, `header`, the text, `trailer`, and then the token `end`.
    """

    prompt: str
    header: str
    trailer: str
    end: int | None


class ChatFormat:
    """From chats and texts to tokens, by one tokenizer and its template."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.frame = _frame(tokenizer)
        # SentencePiece begins every text with a space, which is wrong in the middle of a chat.
        self._adds_space = self._after("\n", "a") not in (None, self.encode_start("a"))

    def encode_start(self, text: str) -> tuple[int, ...]:
        """The tokens of a text that nothing comes before."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode(self, text: str, before: str = "\n") -> tuple[int, ...]:
        """The tokens of a text that continues a chat, where it follows `before`."""
        if not self._adds_space:
            return self.encode_start(text)
        return self._after(before, text) or self._after("\n", text) or self.encode_start(text)

    def _after(self, before: str, text: str) -> tuple[int, ...] | None:
        """The tokens that `text` adds to those of `before`. None if a token spans both."""
        first, whole = self.encode_start(before), self.encode_start(before + text)
        return whole[len(first) :] if whole[: len(first)] == first else None

    def prompt(self, messages: Sequence[Mapping[str, Any]], thinking: bool) -> tuple[int, ...]:
        """A chat up to where the model writes: a new turn, or the rest of the assistant's last."""
        if isinstance(messages, str | Mapping) or not len(messages):
            raise OfftargetError("a chat is a list of messages, each with a role and a content")
        chat = [plain_message(f"message {n}", message) for n, message in enumerate(messages, 1)]
        begun = chat[-1]["role"] == "assistant"
        if begun and "tool_calls" in chat[-1]:
            raise OfftargetError("the chat ends in a tool call: add the tool's reply")
        ending = "continue_final_message" if begun else "add_generation_prompt"
        options = {ending: True, "enable_thinking": thinking}
        text = _render(self.tokenizer, chat, **options)
        _check_nothing_is_lost(self.tokenizer, chat, text, options)
        return self.encode_start(text)

    def answer(self, text: str) -> tuple[int, ...]:
        """The tokens after the prompt in a whole chat whose answer is `text`."""
        header = self.frame.header
        # What a model wrote has the header already, or another with the same markers.
        if text.startswith(header) or any(marker in text for marker in _MARKER.findall(header)):
            header = ""
        return self.ending(header + text, self.frame.prompt)

    def ending(self, text: str, before: str = "\n") -> tuple[int, ...]:
        """The tokens of the last part of an answer, and those that end its turn."""
        if self.frame.end is None:
            raise OfftargetError("the model's tokenizer names no token that ends a turn")
        trailer = "" if text.endswith(self.frame.trailer) else self.frame.trailer
        return (*self.encode(text + trailer, before), self.frame.end)

    def stop_tokens(self, model: Any) -> frozenset[int]:
        """The token that ends a turn, and each that the model or the tokenizer names as an end."""
        tokens = {self.frame.end}
        for source in (model.generation_config, model.config.get_text_config(), self.tokenizer):
            named = getattr(source, "eos_token_id", None)
            tokens.update([named] if isinstance(named, int) else named or [])
        return frozenset(token for token in tokens if token is not None)

    def for_adapter(self, folder: Path) -> "ChatFormat":
        """The format that an adapter was trained in: this one, unless it was saved with another."""
        template = _saved_template(folder)
        if not template or template == self.tokenizer.chat_template:
            return self
        path, vocabulary = folder / "tokenizer.json", self.tokenizer.get_vocab()
        for token in _read_object(path).get("added_tokens") or []:
            if token["content"] in template and vocabulary.get(token["content"]) != token["id"]:
                raise OfftargetError(
                    f"{folder} was trained with the token {token['content']}, which the base "
                    "model's tokenizer lacks: merge the adapter into its model, and give that"
                )
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = template
        return ChatFormat(tokenizer)


def _saved_template(folder: Path) -> str | None:
    """The chat template in a folder: a file by itself, or an entry of the tokenizer's config."""
    path = folder / TEMPLATE_FILE
    if path.exists():
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise OfftargetError(f"cannot read {path}: {first_line(error)}") from error
    template = _read_object(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}.get("default")
    return template


def _read_object(path: Path) -> dict[str, Any]:
    content = files.read_json(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise OfftargetError(f"{path} is not as transformers saves it: save the tokenizer again")
    return content


def _render(tokenizer: Any, chat: list[Message], **options: bool) -> str:
    if not tokenizer.chat_template:
        raise OfftargetError("the model's tokenizer has no chat template: use a chat model")
    try:
        return tokenizer.apply_chat_template(
            chat, tokenize=False, strftime_now=_TODAY.strftime, **options
        )
    except (TemplateError, TypeError, ValueError) as error:
        has_system = any(message["role"] == "system" for message in chat)
        fix = _fix("system") if has_system else "change them, or use another model"
        raise OfftargetError(
            f"the model's chat template refuses the messages ({first_line(error)}): {fix}"
        ) from error


def _check_nothing_is_lost(
    tokenizer: Any, chat: list[Message], text: str, options: Mapping[str, bool]
) -> None:
    """Refuse a chat with a role or a field that the template silently skips.

    A template may shorten what it does know, as Qwen3's drops the reasoning of earlier turns.
    """
    for index, message in enumerate(chat):
        for field in (*REASONING_FIELDS, "tool_calls"):
            reads_it = rf"""\.{field}\b|["']{field}["']"""
            if field in message and not re.search(reads_it, tokenizer.get_chat_template()):
                raise OfftargetError(
                    f"the model's chat template has no place for the {field} of message "
                    f"{index + 1}: write that into its content, or use another model"
                )
        if message["content"].strip() not in text:
            marked = [*chat[:index], message | {"content": _MARK}, *chat[index + 1 :]]
            if _MARK not in _render(tokenizer, marked, **options):
                raise OfftargetError(
                    f"the model's chat template leaves out message {index + 1}, of the "
                    f"{message['role']} role: {_fix(message['role'])}"
                )


def _fix(role: str) -> str:
    if role in ("user", "assistant"):
        return "use another model"
    return f"put the {role} message's text in the user's"


def _frame(tokenizer: Any) -> Frame:
    """What the template writes around an answer, found by rendering a short chat.

    Where no marker ends the turn, the tokenizer's end token does.
    """
    question = [{"role": "user", "content": "Hello"}]
    try:
        prompt = _render(tokenizer, question, add_generation_prompt=True, enable_thinking=False)
        chat = [*question, {"role": "assistant", "content": _MARK}]
        before, _, after = _render(tokenizer, chat, enable_thinking=False).partition(_MARK)
    except OfftargetError:
        return Frame("\n", "", "", tokenizer.eos_token_id)
    # Some prompts open reasoning that a finished turn leaves out. An answer follows them at once.
    header = before.removeprefix(prompt) if before.startswith(prompt) else ""
    markers = tokenizer.added_tokens_decoder
    for token in tokenizer.encode(after, add_special_tokens=False):
        if token in markers and markers[token].content.strip():
            return Frame(prompt, header, after.partition(markers[token].content)[0], token)
    return Frame(prompt, header, "", tokenizer.eos_token_id)
