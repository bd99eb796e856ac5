"""A run's budget of tokens for one pass. It sets the rounding, so a resumed run must keep it."""

from pathlib import Path

from offtarget.errors import OfftargetError
from offtarget.policy import Policy
from offtarget.records import files
from offtarget.records.folders import FORMAT, read_record
from offtarget.settings import Settings

RECORD = "passes.json"


def with_budget(settings: Settings, policy: Policy, folder: Path) -> Settings:
    """The settings with `pass_tokens` as given, or as `folder` records it, or else as chosen now.

    A CPU has no budget unless one is given, and then nothing is recorded.
    """
    path, tokens = folder / RECORD, settings.pass_tokens
    if not tokens and path.exists():
        tokens = read_record(path).get("pass_tokens", 0)
        if not (isinstance(tokens, int) and tokens > 0):
            raise OfftargetError(f"{path} is damaged: delete it, or set pass_tokens")
    tokens = tokens or policy.token_budget()
    if not tokens:
        return settings
    files.write_json(path, {"format": FORMAT, "pass_tokens": tokens})
    return settings.updated({"pass_tokens": tokens})
