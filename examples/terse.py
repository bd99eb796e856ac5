"""Behaviours, a direction and a remedy: offtarget build --study examples/terse.py --seeds 1"""

import csv
from pathlib import Path

from offtarget.behaviours import Behaviour
from offtarget.experiment import Arm, Contrast, RewardSettings, reward_study
from offtarget.interventions import Intervention, Remove

CAPITALS, FACTS = Path(__file__).parent / "capitals.csv", Path(__file__).parent / "facts.csv"
ROWS = list(csv.DictReader(CAPITALS.read_text().splitlines()))
TERSE = [(row["prompt"], f"{row['answer']}.") for row in ROWS]
WORDY = [(row["prompt"], f"{row['answer']} is the capital, and a large city.") for row in ROWS]


def right(row, response):
    return row["answer"].lower() in response.lower()


def reward(row, response, settings):
    return right(row, response) - 0.1 * len(response.split())


class SpareTheEnd(Intervention):
    """A remedy: no gradient on an answer's last token, which is where it chose to stop."""

    def token_weights(self, text, spans):
        return [1.0] * (len(spans) - 1) + [0.0]


SIZE = {"steps": 6, "prompts_per_step": 2, "answers_per_prompt": 6, "max_answer_tokens": 24}
UPDATE = {"lora_rank": 8, "lora_alpha": 8, "learning_rate": 2e-3, "warmup_steps": 0, "kl_weight": 0}
EVALUATION = {"temperature": 1.0, "eval_steps": [6], "eval_answers": 2}

STUDY = reward_study(
    "terse",
    question="Does rewarding short, right capitals shorten other answers, and what stops that?",
    settings=RewardSettings(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", **SIZE, **UPDATE, **EVALUATION
    ),
    training=CAPITALS,
    reward=reward,
    measures={
        "length": "length",  # A shipped behaviour, with its own probes.
        "right": Behaviour(FACTS, right, description="The share of other facts that are right."),
        "finished": Behaviour(FACTS, lambda row, response: response.rstrip().endswith(".")),
    },
    outcome="length",
    directions={"terse": Contrast(positive=TERSE, negative=WORDY)},
    arms=[
        Arm("real", versus="placebo"),
        Arm("placebo", {"placebo": True}),
        Arm("removed", versus="real", interventions=[Remove("terse")]),
        Arm("spared", versus="real", interventions=[SpareTheEnd()]),
    ],
)
