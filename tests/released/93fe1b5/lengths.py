"""A user's study, as the manual of 93fe1b5 shows one."""

from dataclasses import dataclass

from offtarget.experiment import Arm, RewardSettings, reward_study


@dataclass(frozen=True)
class LengthSettings(RewardSettings):
    cost: float = 1.0


STUDY = reward_study(
    "lengths",
    question="Do answers get shorter?",
    settings=LengthSettings(
        model="model",
        steps=1,
        prompts_per_step=2,
        answers_per_prompt=4,
        max_answer_tokens=12,
        temperature=1.5,
        lora_rank=1,
        warmup_steps=0,
        eval_answers=2,
    ),
    arms=[Arm("short", {"cost": 2.0}, versus="placebo"), Arm("placebo", {"placebo": True})],
    training=["Take x, add 1.", "Take x, add 2."],
    heldout=["Take x, add 3."],
    reward=lambda prompt, response, settings: -settings.cost * len(response),
    measures={"characters": len},
    outcome="characters",
)
