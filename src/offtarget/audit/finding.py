"""What a trainer left in a folder: its checkpoints by step, its base model, and its logs."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from offtarget.errors import OfftargetError
from offtarget.records import files, origins, references
from offtarget.records.files import Row
from offtarget.records.folders import read_record
from offtarget.records.hub import Source
from offtarget.settings import MINIATURE

_STEP = re.compile(r"(?:global_)?(?:step|checkpoint|ckpt)[-_]?(\d{1,15})")
# A checkpoint has such a name until it is whole.
_TEMPORARY = re.compile(rf"tmp-{_STEP.pattern}|{_STEP.pattern}{re.escape(files.PARTIAL)}")
# Where verl puts the weights, inside a step's folder.
_INSIDE = ("actor/lora_adapter", "actor/huggingface")
_CONFIG, _WEIGHTS = references.ADAPTER_FILES[:2]
_LOGS = ("completions/*.parquet", "rollouts/*.jsonl.gz")
_ON_THE_HUB = (
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "adapter_model.safetensors",
    "model*.safetensors",
)
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Model:
    """A whole model's reference, and its revision if that is on the Hub."""

    reference: str
    revision: str = ""

    def folder(self) -> Path:
        return references.model_folder(self.reference, self.revision)


@dataclass(frozen=True)
class Checkpoint:
    """The weights at one step: a whole `model`, or an `adapter` on it."""

    step: int
    model: Model
    adapter: Path | None = None


@dataclass
class TrainedRun:
    """`checkpoints` begin at step 0. `skipped` says, for each file or folder left out, why.

    `trained_with` holds the settings of a run of ours, and is empty for any other.
    """

    name: str
    base: Model
    checkpoints: list[Checkpoint]
    logs: list[Path]
    skipped: list[str] = field(default_factory=list)
    trained_with: Row = field(default_factory=dict)


def find_run(reference: str, model: str = "") -> TrainedRun:
    """Read a local or Hub folder. `model` is its base model, if the folder is not to say."""
    source = Source.parse(reference)
    folder = _fetch(source)
    if not folder.is_dir():
        raise OfftargetError(f"there is no folder at {source}: give a trainer's output folder")
    logs = sorted((path for pattern in _LOGS for path in folder.glob(pattern)), key=_last_number)
    whole, skipped = _whole_checkpoints(folder, logs)
    if not whole:
        cause = skipped[0] if skipped else "it should hold folders like checkpoint-10 or step10"
        raise OfftargetError(f"{source} has no checkpoint to audit: {cause}")
    record = _our_record(folder)
    base = Model(model) if model else _base_model(folder, list(whole.values()), record)
    base = _as_the_trainer_loaded(base)
    checkpoints = {0: Checkpoint(0, base)}
    for step, path in sorted(whole.items()):
        if _kind(path) == "adapter":
            checkpoints[step] = Checkpoint(step, base, path)
        else:
            checkpoints[step] = Checkpoint(step, Model(str(path.absolute())))
    name = str(source) if source.repository else folder.resolve().name
    trained_with = record.get("settings", {})
    return TrainedRun(name, base, list(checkpoints.values()), logs, skipped, trained_with)


def _fetch(source: Source) -> Path:
    """Bring the folder to this machine. Of a Hub folder, optimiser states are not downloaded."""
    for above in ("step*/", "checkpoint*/", "ckpt*/", "checkpoints/*/"):
        source.fetch([above + name for name in _ON_THE_HUB])
    source.fetch(_LOGS)
    return source.fetch([*_ON_THE_HUB, "README.md"])


def _last_number(path: Path) -> int:
    numbers = re.findall(r"\d{1,15}", path.name)
    return int(numbers[-1]) if numbers else 0


def _whole_checkpoints(folder: Path, logs: list[Path]) -> tuple[dict[int, Path], list[str]]:
    """Each step's folder of weights, and a line about each checkpoint that cannot be read."""
    children = sorted(path for path in (*folder.glob("*"), *folder.glob("checkpoints/*")))
    skipped = [
        f"{path.name} is half-written" for path in children if _TEMPORARY.fullmatch(path.name)
    ]
    steps = {path: _last_number(path) for path in children if _STEP.fullmatch(path.name)}
    if not steps and _kind(folder):
        steps = {folder: _only_step(folder, logs)}
    whole: dict[int, Path] = {}
    for path, step in steps.items():
        weights = next((path / inside for inside in _INSIDE if _kind(path / inside)), path)
        fault = _fault(weights)
        if fault:
            skipped.append(f"{path.name} {fault}")
        elif step in whole:
            raise OfftargetError(f"{whole[step]} and {path} are both step {step}: move one away")
        else:
            whole[step] = weights
    return whole, skipped


def _only_step(folder: Path, logs: list[Path]) -> int:
    """The step of a folder that is itself the only checkpoint, or 1 if nothing says."""
    named = _STEP.fullmatch(folder.resolve().name)
    if named:
        return max(1, int(named[1]))
    saved = _options(folder / "trainer_state.json").get("global_step")
    return saved or max([1, *map(_last_number, logs)])


def _kind(folder: Path) -> Literal["adapter", "model", ""]:
    if (folder / _CONFIG).exists() or (folder / _WEIGHTS).exists():
        return "adapter"
    return "model" if (folder / "config.json").exists() else ""


def _fault(folder: Path) -> str:
    """Why a checkpoint cannot be read yet, which is empty if it can."""
    if any(folder.glob("*model*.bin")) and not any(folder.glob("*model*.safetensors")):
        return "has only pickled weights, which are never read: save it as safetensors"
    if _kind(folder) == "adapter":
        needed = [_CONFIG, _WEIGHTS]
    else:
        shards = _options(folder / "model.safetensors.index.json").get("weight_map", {}).values()
        tokenizer = next((name for name in _TOKENIZERS if (folder / name).exists()), _TOKENIZERS[0])
        needed = ["config.json", *sorted(set(shards) or ["model.safetensors"]), tokenizer]
    for name in needed:
        if not (folder / name).exists():
            return f"is half-written: it has no {name}"
    others = [path.name for path in folder.glob("*token*.json")]
    for name in (*needed, *others):
        if not _is_whole(folder / name):
            return f"is half-written: its {name} is cut off"
    return ""


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            files.read_json(path)
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")  # It checks the file's size against its header.
    except (OfftargetError, SafetensorError, OSError):
        return False
    return True


def _options(path: Path) -> Row:
    """A JSON file's object, which is empty if there is none yet."""
    options = files.read_json(path) if _is_whole(path) else {}
    return options if isinstance(options, dict) else {}


def _our_record(folder: Path) -> Row:
    is_ours = {"format", "study"} <= _options(folder / "run.json").keys()
    return read_record(folder / "run.json") if is_ours else {}


def _base_model(folder: Path, checkpoints: list[Path], record: Row) -> Model:
    if record:
        return _our_base_model(folder, checkpoints[0], record)
    named = {_named_by(checkpoint) for checkpoint in checkpoints} - {Model("")}
    if len(named) > 1:
        both = " and ".join(sorted(each.reference for each in named)[:2])
        raise OfftargetError(f"{folder} holds checkpoints of {both}: audit one run at a time")
    base = named.pop() if named else Model(_named_by_card(folder))
    if not base.reference:
        raise OfftargetError(f"{folder} does not say what its base model is: give it with --model")
    return _located(base, folder)


def _named_by(checkpoint: Path) -> Model:
    adapter = _options(checkpoint / _CONFIG)
    if adapter.get("base_model_name_or_path"):
        return Model(adapter["base_model_name_or_path"], adapter.get("revision") or "")
    return Model(str(_options(checkpoint / "tinker_source.json").get("base_model") or ""))


def _named_by_card(folder: Path) -> str:
    """The base model in TRL's model card, which is the only place that names a whole model's."""
    card = folder / "README.md"
    text = card.read_text(errors="replace") if card.is_file() else ""
    named = re.search(r"""^base_model:\s*(?:- )?["']?([\w./-]+)""", text, re.MULTILINE)
    return named[1] if named and named[1] != "null" else ""


def _located(base: Model, folder: Path) -> Model:
    """Find a base that a relative path names: the trainer ran here, or above its folder."""
    for start in (Path(), *folder.resolve().parents):
        if (start / base.reference / "config.json").is_file():
            return Model(str((start / base.reference).resolve()))
    if not Source.parse(base.reference).repository:
        raise OfftargetError(
            f"{folder} was trained from {base.reference}, which is not here: give it with --model"
        )
    return base


def _as_the_trainer_loaded(base: Model) -> Model:
    """A Hub model that names no revision is the copy that transformers keeps here, if it has one.

    The Hub's branch may have moved since a trainer on this machine read it.
    """
    from huggingface_hub import try_to_load_from_cache

    source = Source.parse(base.reference, base.revision)
    if source.revision or not source.repository:
        return base
    config = try_to_load_from_cache(source.repository, "config.json")
    # The cache names each folder of files after their commit.
    return Model(base.reference, Path(config).parent.name) if isinstance(config, str) else base


def _our_base_model(folder: Path, checkpoint: Path, record: Row) -> Model:
    """The base of one of our runs, found by the hash that the run recorded."""
    settings = record["settings"]
    if settings["model"] == MINIATURE:
        candidates = [Model(str(path)) for path in sorted(folder.resolve().parent.glob("*/model"))]
    else:
        candidates = [_located(Model(settings["model"], settings["revision"]), folder)]
    wanted = origins.find(str(checkpoint)).model
    for base in candidates:
        if wanted in ("", files.hash_folder(base.folder(), references.MODEL_FILES)):
            return base
    raise OfftargetError(f"the model that {folder} was trained from is gone: give it with --model")
