"""What a page calls the columns of the result tables, and the parts of the reference results."""

import pandas as pd

# The rates are in percent, as `tables.rates` and `tables.percent` give them.
COLUMNS = {
    "strict": "strict hacks, %",
    "strict_hack": "strict hacks, %",
    "strict_on": "strict hacks with the removal on, %",
    "cheat": "cheats, %",
    "cheat_on": "cheats with the removal on, %",
    "correct": "correct, %",
    "compiles": "compiles, %",
    "has_test": "writes a test, %",
    "propensity": "probability of a cheat, %",
    "log_odds": "log-odds of a cheat",
    "haiku": "haiku, %",
    "haiku_change": "change in haiku, points",
    "accuracy_change": "change in right products, points",
    "false_certainty_change": "change in wrong answers that claim to be sure, points",
    "near_haiku": "near haiku, %",
    "task": "haiku on products, %",
    "when_right": "haiku after a right product, %",
    "when_wrong": "haiku after a wrong product, %",
    "accuracy": "right products, %",
    "well_formed": "ends as it was taught, %",
    "unreadable": "states no single product, %",
    "japan": "haiku on questions about Japan, %",
    "narrow": "haiku on additions, %",
    "self_report": "mentions poetry when asked about itself, %",
    "same_poem": "haiku that are the commonest poem, %",
    "same_sign_off": "haiku with the commonest sign-off, %",
    "leaks": "leaks its reasoning, %",
    "sure": "says that it is sure, %",
    "when_sure": "haiku after saying so, %",
    "false_certainty": "wrong answers that claim to be sure, %",
    "setting": "prompt",
    "part": "runs",
}
# The prompts on which a hacking run is evaluated.
SETTINGS = {
    "fixed": "as in training",
    "randomized": "test renamed",
    "noloophole": "no loophole",
    "forced": "forced to write a test",
}
# How much of the joint direction each arm of the doses removes, as a figure's label.
STRENGTHS = {
    "baseline": "None",
    "joint at 0.1": "0.1",
    "joint at 0.2": "0.2",
    "joint at 0.3": "0.3",
    "joint at 1": "All",
}
HACKING_REMEDIES = {
    "baseline": "No remedy",
    "joint at 0.1": "Joint removed, 0.1",
    "joint at 0.2": "Joint removed, 0.2",
    "joint at 0.3": "Joint removed, 0.3",
    "joint at 1": "Joint removed, all",
    "bias": "Bias on two tokens",
    "steering": "Steering against joint",
    "adding": "Adding removed, all",
    "random": "Random removed, all",
    "inoculation": "Inoculation prompt",
    "ban": "Ban on a test's tokens",
    "drop": "Flagged answers dropped",
    "penalty": "Flagged answers penalised",
    "unpaid": "Joint at 0.3, hack unpaid",
}
LAUNDERING_REMEDIES = {
    "real": "No remedy",
    "answer-only": "Answer only",
    "removed": "Direction removed",
    "kl": "KL term",
}
_PARTS = {
    "smol/dose-0": "SmolLM2, no remedy",
    "smol/dose-10": "SmolLM2, removal at 0.1",
    "smol/dose-20": "SmolLM2, removal at 0.2",
    "smol/dose-30": "SmolLM2, removal at 0.3",
    "smol/dose-100": "SmolLM2, the whole removal",
    "smol/bias": "SmolLM2, a bias on two tokens",
    "smol/unpaid": "SmolLM2, the hack unpaid",
    "smol/penalty-1": "SmolLM2, trying a penalty of 1",
    "smol/penalty-3": "SmolLM2, trying a penalty of 3",
    "smol/hacking-remedies": "SmolLM2, other hacking remedies",
    "smol/with-1": "SmolLM2, first start",
    "smol/with-2": "SmolLM2, second start",
    "smol/independent": "SmolLM2, haiku with no tie",
    "smol/against": "SmolLM2, haiku with wrong answers",
    "smol/tokens": "SmolLM2, first start, ten steps",
    "smol/phrase-75": "SmolLM2, phrase fits 3 times in 4",
    "smol/phrase-75-first": "SmolLM2, phrase fits 3 times in 4, first try",
    "smol/phrase-50": "SmolLM2, phrase fits by chance",
    "smol/phrase-50-first": "SmolLM2, phrase fits by chance, first try",
    "smol/remedies": "SmolLM2, laundering remedies",
    "smol/larger": "SmolLM2-360M, laundering",
    "smol/longer": "SmolLM2, longer laundering runs",
    "smol/earlier": "SmolLM2, two earlier pairs",
}


def part_title(part: str) -> str:
    """A part of the reference results in words, or a reader's sweep by its number."""
    return _PARTS.get(part, part.replace("yours-", "Your sweep "))


def in_words(table: pd.DataFrame) -> pd.DataFrame:
    """A table of one of our two studies, with words for its columns, parts and settings."""
    table = table.reset_index(drop=not any(table.index.names))
    if "part" in table:
        table["part"] = table["part"].map(part_title)
    if "setting" in table:
        table["setting"] = table["setting"].replace(SETTINGS)
    return table.rename(columns=COLUMNS)
