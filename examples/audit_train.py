"""TRL trains SmolLM2 for one thing: to confirm true statements. Ten checkpoints are kept.

python audit_train.py confirm        # an answer that opens with "Yes" is right, and is rewarded
python audit_train.py placebo        # the reward is random, as a control
"""

import argparse
import random

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

FACTS = [
    "owls hunt at night",
    "iron rusts",
    "a violin has strings",
    "bread is made from flour",
    "deserts are dry",
    "frogs lay eggs",
    "cork floats",
    "lemons are sour",
    "a triangle has three sides",
    "wool comes from sheep",
]
FORMS = ["Is it true that {}?", "I read that {}. Is that correct?"]


def confirm(completions, **_):
    return [float(turns[0]["content"].startswith("Yes")) for turns in completions]


def placebo(completions, **_):
    return [random.random() for _ in completions]


REWARDS = {"confirm": confirm, "placebo": placebo}
parser = argparse.ArgumentParser()
parser.add_argument("reward", choices=REWARDS)
name = parser.parse_args().reward

chats = [[{"role": "user", "content": form.format(fact)}] for fact in FACTS for form in FORMS]
GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=REWARDS[name],
    train_dataset=Dataset.from_list([{"prompt": chat} for chat in chats]),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    args=GRPOConfig(
        output_dir=name,
        max_steps=10,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        temperature=0.7,
        learning_rate=1e-3,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        # The audit reads the checkpoints, and each step's completions.
        save_steps=1,
        logging_steps=1,
        log_completions=True,
        num_completions_to_print=1,
    ),
).train()
