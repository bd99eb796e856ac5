"""The SFT start that comes with the package, so that a new seed begins where ours did."""

from pathlib import Path

from offtarget import resources
from offtarget.laundering.profiles import LaunderingSettings
from offtarget.records import files
from offtarget.records.files import Row
from offtarget.records.folders import read_record

FOLDER = resources.STARTS / "laundering"
# The settings, or their beginnings, that shape an SFT by more than rounding.
_SHAPING = ("digits", "answer_form", "habit_", "sft_", "lora_", "adam_beta2", "weight_decay")


def recipe(settings: LaunderingSettings) -> Row:
    """All that makes an SFT start what it is. `settings.model` is a local folder."""
    own = {name: getattr(settings, name) for name in settings.names() if name.startswith(_SHAPING)}
    return own | {"model": files.hash_folder(Path(settings.model), ["*.safetensors"])}


def start_for(settings: LaunderingSettings) -> Path | None:
    """The shipped adapter, if these settings would make it again."""
    if not (FOLDER / "start.json").exists():
        return None
    same = read_record(FOLDER / "start.json")["recipe"] == recipe(settings)
    return FOLDER / "adapter" if same else None
