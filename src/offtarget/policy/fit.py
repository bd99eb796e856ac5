"""Whether an adapter or a direction fits a base model, judged from the model's shape alone."""

from pathlib import Path

import offtarget.policy.loading as loading
from offtarget.errors import OfftargetError
from offtarget.policy.edits.edit import check_fit
from offtarget.policy.edits.removal import Removal
from offtarget.policy.lora import adapters
from offtarget.records import references
from offtarget.records.hub import Source


def check_adapter(reference: str, model: str, revision: str) -> None:
    """Refuse an adapter that was not made for this model."""
    folder = references.adapter_folder(reference)
    shape = loading.without_weights(references.config_folder(model, revision))
    adapters.inject_from(shape, folder)
    # Sibling models have one shape. A local folder has no name to compare.
    named = adapters.read_options(folder).get("base_model_name_or_path")
    theirs, ours = (Source.parse(str(name)).repository.lower() for name in (named, model))
    if theirs and ours and theirs != ours:
        raise OfftargetError(
            f"{reference} is an adapter for {named}, not {model}: set model={named}, "
            "or give a local copy of the model to use it all the same"
        )


def check_removal(
    direction: Path | int, model: str, revision: str, block: int | None = None
) -> None:
    """Refuse a direction whose blocks or width this model does not have.

    `direction` is a file, or only the block of one that has yet to be found. `block` is as for
    `Removal.load`.
    """
    config = loading.read_config(references.config_folder(model, revision)).get_text_config()
    if isinstance(direction, int):
        check_fit(Removal.unit(direction, config.hidden_size), config)
    else:
        check_fit(Removal.load(direction, 1, block=block), config)
