"""From what a user asks for to a run: its arm and seed, its inputs, and whether those fit."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from offtarget import addresses
from offtarget.errors import OfftargetError, unknown
from offtarget.experiment.arms import Run, check_name
from offtarget.experiment.keys import Need
from offtarget.experiment.study import Study
from offtarget.records import files, origins, references
from offtarget.records.files import Row
from offtarget.records.hub import Source
from offtarget.settings import convert

# A result table holds it as a 64-bit integer.
LARGEST_SEED = 10**18 - 1
# What a build trains on the book's model: the book's tables use 1 to 12, and pilots 100 and up.
NEW_SEED = 13


def trained_as(study: Study, given: Mapping[str, Any]) -> origins.Origin:
    """The arm and seed of the given adapter, if its folders say, and it has no label of its own."""
    adapter = given.get("checkpoint") or given.get("start")
    if adapter and "{" not in adapter and not given.get("label"):
        found = origins.find(adapter)
        if any(found.arm == arm.name for arm in study.arms):
            return found
    return origins.Origin()


def resolve(study: Study, arm: str | None, seed: int | None, given: Mapping[str, Any]) -> Run:
    """An arm or a seed that is left out is the given adapter's own, or else the usual one."""
    for name in given:
        if name not in study.given:
            raise unknown("parameter", name, study.given)
    given = {name: addresses.public(convert(name, value, str)) for name, value in given.items()}
    if given.get("checkpoint") and given.get("start"):
        raise OfftargetError(
            "give checkpoint to evaluate an adapter or start to train it, not both"
        )
    if label := given.get("label"):
        check_name("the label", label)
        if any(label == each.name for each in study.arms):
            raise OfftargetError(f"the label {label} is one of the study's arms: choose another")

    known = trained_as(study, given) if arm is None or seed is None else origins.Origin()
    seed = convert("seed", next(each for each in (seed, known.seed, 1) if each is not None), int)
    if not 0 <= seed <= LARGEST_SEED:
        raise OfftargetError(f"seed must be at least 0 and have at most 18 digits, not {seed}")
    arm = convert("arm", arm, str) if arm is not None else known.arm or None
    request = study.prepare_request({"arm": arm, "seed": seed, **given})
    chosen = study.arm(request.pop("arm") or _usual_arm(study, given))
    for name in given.keys() - {"label"}:
        request[name] = request[name].replace("{arm}", chosen.name).replace("{seed}", str(seed))
    adapter = request.get("checkpoint") or request.get("start")
    origin = origins.find(adapter) if adapter else origins.Origin()
    return Run(chosen, **request, changes=chosen.changes, trained_as=origin)


def _usual_arm(study: Study, given: Mapping[str, str]) -> str:
    """The first arm that trains. A label alone asks for one that only evaluates the model."""
    only_label = [name for name, value in given.items() if value] == ["label"]
    untrained = [arm.name for arm in study.arms if not arm.trains]
    if only_label and untrained:
        return untrained[0]
    return next(arm.name for arm in study.arms if arm.trains)


def fitting_profile(
    study: Study,
    changes: Mapping[str, Any],
    arm: str | None,
    seed: int | None,
    given: Mapping[str, Any],
) -> str:
    """The profile of a run for which none is named.

    A profile sets the questions and the room for answers. So a user's adapter or labelled model
    gets the profile that it was trained under, or that has its base model, or else is refused.
    """
    model = convert("model", changes.get("model", ""), str)
    is_users = given.get("checkpoint") or given.get("start") or (model and given.get("label"))
    if len(study.profiles) == 1 or not is_users:
        return study.usual_profile
    run = resolve(study, arm, seed, given)
    origin, cause = run.trained_as, "is for no profile's model"
    if origin.published and "paper" in study.profiles:
        return "paper"
    if origin.profile in study.profiles:
        fields = dataclasses.fields(study.profiles[origin.profile])
        sources = {field.name for field in fields if field.metadata.get("source") == "file"}
        lacking = sources.intersection(origin.changed).difference(changes)
        if not lacking:
            return origin.profile
        cause = f"was trained under {origin.profile} with other {min(lacking)}"
    else:
        bases = {_hub_name(model), _hub_name(_base_model(run))} - {""}
        for name in (study.usual_profile, *study.profiles):
            if _hub_name(study.profiles[name].model) in bases:
                return name
    raise OfftargetError(
        f"{run.adapter or model} {cause}, so name the profile whose questions and limits it is to "
        f"be measured with: one of {', '.join(study.profiles)}. Only paper has the published tasks"
    )


def title(experiment: Any) -> str:
    """What a message calls an `Experiment`: its profile, or its study if that has only one."""
    if len(experiment.study.profiles) == 1:
        return f"the study {experiment.study.name}"
    return f"the {experiment.profile} profile"


def what_is_asked(experiment: Any) -> str:
    """A sentence on the questions that an `Experiment` measures a model with."""
    settings, study = experiment.settings, experiment.study
    who = f"The {experiment.profile} profile of" if len(study.profiles) > 1 else "The study"
    return (
        f"{who} {study.name} asks the model {study.asks(settings)}, "
        f"and cuts each answer at {settings.max_answer_tokens} tokens."
    )


def _base_model(run: Run) -> str:
    """What a run's adapter says that it was trained on. A whole model is its own base."""
    if not run.adapter or whole_model(run):
        return run.adapter
    config = files.read_json(references.adapter_config(run.adapter))
    return str(config.get("base_model_name_or_path") or "") if isinstance(config, dict) else ""


def _hub_name(reference: str) -> str:
    return Source.parse(reference).repository.lower()


def whole_model(run: Run) -> bool:
    """Whether the checkpoint is a model's folder, and not an adapter's."""
    names = ["config.json", references.ADAPTER_FILES[0]]
    folder = Source.parse(run.checkpoint).fetch(names) if run.checkpoint else None
    return folder is not None and [(folder / name).exists() for name in names] == [True, False]


def loaded_step(run: Run) -> int:
    """The step that the checkpoint's path names, as ours, verl's and TRL's do, or else 0."""
    linked = Source.parse(run.checkpoint).up(0).path.name if run.checkpoint else ""
    steps = re.findall(r"(?:step|checkpoint|ckpt)[-_]?(\d{1,15})", f"{run.checkpoint} {linked}")
    return int(["0", *steps][-1])


def needs(run: Run) -> list[Need]:
    """What a run was given, which may have to be downloaded."""
    return list(_given(run).values())


def _given(run: Run) -> dict[str, Need]:
    """By the names that records use."""
    found = {
        "checkpoint": Need("model" if whole_model(run) else "adapter", run.checkpoint),
        "start": Need("adapter", run.start),
        "direction": Need("file", run.direction),
        "own_direction": Need("file", run.inherited),
    }
    return {name: need for name, need in found.items() if need.reference}


def inputs(run: Run, by_content: bool = True) -> Row:
    """What a run was given, as its keys hold it."""
    found: Row = {
        name: need.content() if by_content else need.reference for name, need in _given(run).items()
    }
    return found | ({"step": loaded_step(run)} if run.checkpoint else {})


def check_fit(run: Run, model: tuple[str, str] | None) -> None:
    """Fail before any sampling if what a run was given is absent or damaged, or does not fit the
    base model and revision. A miniature gives none of those until it is made."""
    inputs(run)
    if whole := whole_model(run):
        if not run.label:
            raise OfftargetError(
                f"{run.checkpoint} is a whole model, and so none of the study's arms: give a label"
            )
        model = run.checkpoint, ""
    removed = run.direction or run.inherited
    if not (model and (run.adapter or removed)):
        return
    from offtarget.policy import fit

    if run.adapter and not whole:
        fit.check_adapter(run.adapter, *model)
        if run.trained_as.model and not references.missing_bytes("model", *model):
            folder = references.model_folder(*model)
            if run.trained_as.model != files.hash_folder(folder, references.MODEL_FILES):
                raise OfftargetError(
                    f"{run.adapter} was trained on another base model: give that as model, "
                    "or copy the adapter out of its run to use it all the same"
                )
    if removed:
        fit.check_removal(references.pinned_file(removed), *model, block=0)


def source_of(run: Run) -> str:
    """How the book names a run's adapter: its Hub reference, or only the end of its path."""
    source = Source.parse(run.adapter)
    end = source.path.parts[-5 if source.path.name == "lora_adapter" else -3 :]
    return str(source) if source.repository else "/".join(end)
