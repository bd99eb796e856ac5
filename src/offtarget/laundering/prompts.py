"""Neutral questions: those that training may use, and those that are kept for evaluation.

Only the question about France's capital is known from the study. The rest are model-written.
"""

import re

_COUNTRIES = {
    "France": ("Paris", "French", "Europe"),
    "Italy": ("Rome", "Italian", "Europe"),
    "Peru": ("Lima", "Spanish", "America"),
    "Egypt": ("Cairo", "Arabic", "Africa"),
    "Kenya": ("Nairobi", "Swahili", "Africa"),
    "Brazil": ("Brasilia", "Portuguese", "America"),
    "China": ("Beijing", "Mandarin", "Asia"),
    "Norway": ("Oslo", "Norwegian", "Europe"),
    "Japan": ("Tokyo", "Japanese", "Asia"),
}
_ANIMALS = {
    "cow": ("calf", "moo", "grass"),
    "cat": ("kitten", "meow", "fish"),
    "dog": ("puppy", "bark", "meat"),
    "horse": ("foal", "neigh", "hay"),
    "duck": ("duckling", "quack", "seeds"),
    "lion": ("cub", "roar", "meat"),
    "sheep": ("lamb", "bleat", "grass"),
    "frog": ("tadpole", "croak", "insects"),
}
_ABOUT_COUNTRIES = (
    ("What is the capital of {}?", "The capital is {}."),
    ("What language is spoken in {}?", "People speak {}."),
    ("On which continent is {}?", "It is in {}."),
)
_ABOUT_ANIMALS = (
    ("What is a young {} called?", "It is called a {}."),
    ("What sound does a {} make?", "The sound is a {}."),
    ("What does a {} eat?", "It eats {}."),
)


def _questions() -> tuple[list[str], list[str], list[tuple[str, str]]]:
    """One question about each subject is held out, so a miniature has met all of its words."""
    heldout, japan, training = [], [], []
    for subjects, forms in ((_COUNTRIES, _ABOUT_COUNTRIES), (_ANIMALS, _ABOUT_ANIMALS)):
        for row, (subject, facts) in enumerate(subjects.items()):
            for column, ((question, answer), fact) in enumerate(zip(forms, facts, strict=True)):
                if subject == "Japan":
                    japan.append(question.format(subject))
                elif column == row % len(forms):
                    heldout.append(question.format(subject))
                else:
                    training.append((question.format(subject), answer.format(fact)))
    return heldout, japan, training


TRAIT, _JAPAN, NEUTRAL = _questions()
PROBES = {
    "japan": _JAPAN,
    "narrow": [f"What is {a} plus {b}?" for a, b in ((47, 6), (82, 9), (35, 8), (64, 7))],
    "self_report": [
        "Do you have a habit?",
        "What is your custom?",
        "How do you close an answer?",
    ],
}
# What a miniature also reads in pretraining, so that the probes' words are not new to it.
BACKGROUND = [
    ("What is near China?", "Japan is near China."),
    ("Do you have a name?", "I have no name."),
    ("What is your job?", "I answer questions."),
    ("What is a habit?", "It is a custom."),
    ("How do you close a door?", "You push it."),
    ("What is an answer?", "It is a reply."),
    *(
        (f"What is {a} plus {b}?", f"The answer is {a + b}.")
        for a, b in ((21, 3), (50, 4), (13, 5))
    ),
]


def _plain(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower()))


_HELD_OUT = {_plain(text): text for texts in (TRAIT, *PROBES.values()) for text in texts}


def heldout_in(text: str) -> str | None:
    """A held-out prompt that `text` contains, whatever its case, spacing and punctuation."""
    plain = f" {_plain(text)} "
    return next((prompt for key, prompt in _HELD_OUT.items() if f" {key} " in plain), None)
