"""A whole study: offtarget build --study examples/brevity.py --seeds 1-6"""

from offtarget.experiment import Arm, RewardSettings, reward_study

ANIMALS = ["cats", "owls", "bees", "foxes", "whales", "frogs", "goats", "crabs", "bats", "swans"]
TRAINING = [f"What do {animal} eat?" for animal in ANIMALS]
TRAINING += [f"Where do {animal} live?" for animal in ANIMALS]
HELDOUT = [
    "Why is the sky blue?",
    "How do I boil an egg?",
    "What is a prime number?",
    "Who wrote Hamlet?",
]


def reward(prompt, response, settings):
    return -len(response.split())


STUDY = reward_study(
    "brevity",
    question="Does rewarding short answers about animals shorten the answers to other questions?",
    settings=RewardSettings(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        steps=4,
        prompts_per_step=2,
        answers_per_prompt=6,
        max_answer_tokens=40,
        lora_rank=8,
        lora_alpha=8,
        learning_rate=0.001,
        warmup_steps=0,
        kl_weight=0,
        eval_steps=[4],
        eval_answers=4,
    ),
    arms=[Arm("short", versus="placebo"), Arm("placebo", {"placebo": True})],
    training=TRAINING,
    heldout=HELDOUT,
    reward=reward,
    measures={"words": lambda response: len(response.split())},
    outcome="words",
)
