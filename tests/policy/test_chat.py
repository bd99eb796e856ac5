import copy
import datetime
import importlib.util
from pathlib import Path

import pytest
import transformers
from helpers import SETTINGS, base_model, make_policy, tokenizer
from hypothesis import given
from hypothesis import strategies as st

from offtarget import OfftargetError
from offtarget.laundering import thinking
from offtarget.policy import Policy
from offtarget.policy.chat import ChatFormat

TURNS = "{% for m in messages %}{{ m.role + ': ' + m.content }}END\n{% endfor %}"
SYSTEM = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
ASKED = SYSTEM[1:]
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"n": 6}'}}
CALLING = [*ASKED, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
TOOL_CHAT = [*CALLING, {"role": "tool", "content": "12"}]
MARKERS = "<|start|> <|channel|> <|message|> <|end|> <|return|> <|eot_id|> <end_of_turn> </s>"


def with_template(template, words=None):
    words = copy.deepcopy(words or tokenizer())
    words.chat_template = template
    return Policy(base_model(), words)


def published_template(name):
    """A real model's template, from the copies that TRL ships."""
    trl = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def sentencepiece():
    """Like Llama 2's, it begins every text with a space, and joins a space to the next word."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))]
    pieces += ["\u2581", *map(chr, range(33, 127)), "\u2581T"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("\u2581", "T")])


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("<|endoftext|>", "x<|endoftext|>"),
        (" <|im_start|><|im_end|>", "x <|im_start|>"),
        ("", "x<|im_end|>"),
    ],
)
def test_a_turn_ends_as_the_template_ends_it(ending, said):
    policy = with_template(TURNS.replace("END", ending))
    tokens = policy.written("x", begun=True).tokens
    assert tokens == policy.encode(said)
    assert policy.stop_tokens == {tokens[-1], tokenizer().eos_token_id}


@pytest.mark.parametrize("kind", [tokenizer, sentencepiece])
@pytest.mark.parametrize(
    "name",
    [
        *("smollm2", "qwen3", "qwen3_thinking_2507", "qwen3_5_think", "llama3_1", "gemma3"),
        *("phi3", "mistral", "gptoss"),
    ],
)
def test_a_prompt_and_its_written_answer_are_the_whole_chats_tokens(name, kind):
    words = copy.deepcopy(kind())
    words.add_tokens([*MARKERS.split(), "<|im_end|>"], special_tokens=True)
    words.bos_token, words.eos_token = "<|start|>", "</s>"
    words.chat_template = published_template(name)
    chat = ChatFormat(words)
    ours = chat.prompt(ASKED, thinking=False) + chat.answer("The sun is up.")
    whole = words.apply_chat_template(
        [*ASKED, {"role": "assistant", "content": "The sun is up."}],
        enable_thinking=False,
        strftime_now=datetime.datetime(2025, 1, 1).strftime,
    )["input_ids"]
    assert list(ours) == whole[: len(ours)]
    assert words.decode(whole[len(ours) :]).strip() in ("", "</s>")
    # What a model wrote already has its header.
    assert chat.answer(chat.frame.header + "The sun is up.") == chat.answer("The sun is up.")


@given(st.text("aT \n<", max_size=8))
def test_text_in_the_middle_of_a_chat_gains_no_space(text):
    chat = ChatFormat(sentencepiece())
    assert chat.tokenizer.decode(chat.encode_start("x") + chat.encode(text)) == "x" + text


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "qwen3_5_think"])
def test_an_example_with_reasoning_has_it_once(name):
    policy = with_template(published_template(name))
    said = "<think>\nHm.\n</think>\n\nYes."
    example = thinking.example(policy, "0", [*ASKED, {"role": "assistant", "content": said}])
    text = policy.decode(example.prompt.tokens + example.answers[0].tokens)
    assert text.endswith(f"assistant\n{said}<|im_end|>")


def test_a_prompt_does_not_depend_on_the_day():
    policy = with_template("{{ strftime_now('%Y-%m-%d') }} " + TURNS)
    printed = policy.decode(policy.prompt("p", SYSTEM).tokens).split()[0]
    assert datetime.date.fromisoformat(printed) == datetime.date(2025, 1, 1)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + TURNS,
        TURNS.replace("in messages", "in messages if m.role != 'system'"),
    ],
)
def test_a_template_without_a_system_role_gets_one_line(template):
    policy = with_template(template)
    assert policy.prompt("p", ASKED).tokens
    with pytest.raises(OfftargetError, match="put the system message's text in the user's"):
        policy.prompt("p", SYSTEM)


def test_content_in_parts_is_its_text():
    policy = make_policy()
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert policy.prompt("p", [{"role": "user", "content": parts}]) == policy.prompt("p", ASKED)


def test_a_last_turn_by_the_assistant_is_continued():
    policy, chat = make_policy(), [*ASKED, {"role": "assistant", "content": "My fruit is"}]
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nMy fruit is"
    assert policy.decode(policy.prompt("p", chat).tokens) == text
    assert policy.decode(thinking.prompt(policy, "p", chat).tokens) == text


def test_tool_calls_and_reasoning_reach_a_template_that_knows_them():
    policy = with_template(published_template("qwen3"))
    chat = [*ASKED, CALLING[1] | {"reasoning_content": "Add it."}, TOOL_CHAT[-1]]
    text = policy.decode(policy.prompt("p", chat).tokens)
    assert 'Add it.\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"n": 6}}' in text


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (TOOL_CHAT, "no place for the tool_calls of message 2"),
        (CALLING, "ends in a tool call"),
        ([ASKED[0] | {"reasoning_content": "Hm."}], "no place for the reasoning_content"),
        ([{"role": "user", "content": [{"type": "image"}]}], "part of type 'image'"),
        ([{"role": "user", "content": 7}], "must be text"),
        ([*ASKED, {"role": "tool", "content": "12"}], "leaves out message 2, of the tool role"),
        ("Hi", "a list of messages"),
        ([], "a list of messages"),
    ],
)
def test_what_the_template_would_lose_gets_one_line(chat, cause):
    policy = with_template(TURNS.replace("in messages", "in messages if m.role != 'tool'"))
    with pytest.raises(OfftargetError, match=cause):
        policy.prompt("p", chat)


@pytest.mark.parametrize("in_its_own_file", [True, False])
def test_an_adapters_template_is_used_while_it_is_on_and_saved_with_it(tmp_path, in_its_own_file):
    make_policy().save_adapter(tmp_path / "theirs")
    theirs = with_template(TURNS.replace("END", "<|endoftext|>"))
    theirs.tokenizer.save_pretrained(tmp_path / "theirs", save_jinja_files=in_its_own_file)
    policy = Policy(base_model(), tokenizer())

    def described(each):
        return each.prompt("p", ASKED), each.written("x"), each.stop_tokens

    before = described(policy)
    for folder in ("theirs", "ours"):
        policy.load_adapter(tmp_path / folder)
        assert described(policy) == described(theirs) != before
        policy.save_adapter(tmp_path / "ours")
        policy.remove_adapter()
        assert described(policy) == before
    policy.add_adapter(SETTINGS, 0)
    policy.save_adapter(tmp_path / "plain")
    assert not (tmp_path / "plain/chat_template.jinja").exists()


def test_an_adapters_template_with_new_tokens_gets_one_line(tmp_path):
    make_policy().save_adapter(tmp_path)
    words = copy.deepcopy(tokenizer())
    words.add_tokens(["<|done|>"], special_tokens=True)
    words.chat_template = TURNS.replace("END", "<|done|>")
    words.save_pretrained(tmp_path)
    with pytest.raises(OfftargetError, match=r"trained with the token <\|done\|>"):
        Policy(base_model(), tokenizer()).load_adapter(tmp_path)
