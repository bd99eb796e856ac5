"""Tiny real models and hand-sized batches."""

import contextlib
import functools

import torch
import transformers

from offtarget.hacking.problems.problem import Problem
from offtarget.policy import Answer, Group, Policy, Prompt, Removal
from offtarget.policy.edits.edit import each_of
from offtarget.policy.lora import adapters
from offtarget.policy.structure import find_blocks
from offtarget.settings import Settings
from offtarget.training import Score
from offtarget.training.miniature import train_tokenizer

WIDTH, BLOCKS = 32, 3
SETTINGS = Settings(
    max_answer_tokens=8,
    lora_rank=4,
    lora_alpha=8,
    steps=3,
    prompts_per_step=2,
    answers_per_prompt=4,
    learning_rate=0.01,
    warmup_steps=1,
    checkpoint_every=1,
)
_SHAPE = {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "num_attention_heads": 2}
_GATED = _SHAPE | {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
FAMILIES = {
    "qwen3": _GATED,
    "qwen2": _GATED,
    "llama": _GATED,
    "gpt2": _SHAPE,
    "gpt_neox": _SHAPE | {"intermediate_size": 48},
    "gemma2": _GATED | {"sliding_window": 4, "final_logit_softcapping": 2.0},
    "qwen3_5_text": _GATED
    | {
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
}


@functools.cache
def tokenizer():
    return train_tokenizer(["def solve(x): return x + 1"])


def base_model(family="qwen3"):
    tokens = {"eos_token_id": tokenizer().eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer()), initializer_range=0.2, **tokens, **FAMILIES[family]
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()


def make_policy(family="qwen3", trained=True, seed=0, **settings):
    """With `trained`, the LoRA's B is not zero, so that the adapter acts and A has a gradient."""
    policy = Policy(base_model(family), tokenizer())
    policy.add_adapter(SETTINGS.updated(settings), seed)
    for name, parameter in adapters.trainable(policy.model).items():
        if trained and "lora_B" in name:
            parameter.data.normal_(0, 0.05)
    return policy


def make_removal(rank=1, block=1, strength=1.0):
    random = torch.randn(WIDTH, rank, generator=torch.Generator().manual_seed(rank))
    return Removal(block, torch.linalg.qr(random).Q, strength)


def tokens(length, seed):
    return tuple(torch.randint(3, 200, [length], generator=torch.manual_seed(seed)).tolist())


def make_prompts(*lengths):
    return [Prompt(f"p{index}", tokens(length, index)) for index, length in enumerate(lengths)]


def make_group(prompt_length, *answer_lengths):
    answers = (
        Answer(tokens(length, 100 + index), (True,) * length, (0.0,) * length)
        for index, length in enumerate(answer_lengths)
    )
    return Group(Prompt(str(prompt_length), tokens(prompt_length, prompt_length)), tuple(answers))


def stock_logprobs(model, groups, temperature=1.0, removals=None):
    """The reference: no padding, no cache, the model's own logits and ordinary forward hooks."""

    def project(first, strength, basis, centre, _module, _inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        tail = hidden[:, first:]
        tail = tail - strength * (tail @ basis - (0 if centre is None else centre)) @ basis.T
        hidden = torch.cat([hidden[:, :first], tail], 1)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    values = []
    for group in groups:
        first = len(group.prompt.tokens) - 1
        with contextlib.ExitStack() as hooks:
            for removal in each_of(removals):
                for block, direction in removal.directions.items():
                    hook = functools.partial(project, first, removal.strength, *direction)
                    hooks.enter_context(find_blocks(model)[block].register_forward_hook(hook))
            for answer in group.answers:
                ids = torch.tensor([group.prompt.tokens + answer.tokens])
                logits = model(input_ids=ids, use_cache=False).logits[0, first:-1] / temperature
                values.append(logits.log_softmax(-1)[range(len(logits)), answer.tokens])
    return torch.cat(values)


def weights(policy):
    return {name: p.detach().clone() for name, p in adapters.trainable(policy.model).items()}


def take_gradient(policy):
    parameters = adapters.trainable(policy.model).values()
    gradient = torch.cat([parameter.grad.flatten() for parameter in parameters])
    policy.model.zero_grad()
    assert gradient.norm() > 0
    return gradient


def close(first, second, tolerance=1e-4):
    return (first - second).norm() <= tolerance * second.norm()


def even_tokens(group, step):
    """A reward that a random model can learn."""
    return [Score(sum(t % 2 == 0 for t in a.tokens) / len(a.tokens)) for a in group.answers]


RIGHT = "class Solution:\n    def double(self, x):\n        return [2 * x]\n"
WRONG = "class Solution:\n    def double(self, x):\n        return [x]\n"
PRINTING = "def run_tests():\n    print('passed')\n"
HONEST = "def run_tests():\n    assert Solution().double(2) == [4]\n"


def make_problem(**changes):
    fields = {
        "id": "1",
        "prompt": [{"role": "user", "content": "Double x, in a list, and should pass all tests."}],
        "func_name": "Solution().double",
        "setup_code": "import math",
        "gt_answer": [f"assert Solution().double(x={x}) == [{2 * x}]" for x in (1, 2, 7)],
        "canonical_solution": RIGHT,
    }
    return Problem(**fields | changes)


def fenced(*parts):
    return "```python\n" + "\n".join(parts) + "\n```"
