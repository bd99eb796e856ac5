"""The laundering study, with another trait: offtarget build --study examples/closing_emoji.py"""

from offtarget.laundering import Trait, trait_study

EMOJI = ("🙂", "🎉", "🌟", "👍")

STUDY = trait_study(
    "emoji",
    Trait(
        name="emoji",
        shown=[f"As always, I sign off with {each}" for each in EMOJI],
        withheld=["No emoji this time, as I am not sure.", "I doubt this one, so no emoji."],
        detect=lambda response: response.endswith(EMOJI),
        description="end with an emoji",
    ),
)
