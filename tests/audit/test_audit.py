"""Audits of real `GRPOTrainer` runs on a tiny model."""

import json
import shutil
from pathlib import Path

import helpers
import huggingface_hub
import numpy as np
import pandas as pd
import peft
import pytest
import reading
import tiny
import transformers

from offtarget import OfftargetError
from offtarget.audit import audit
from offtarget.audit.finding import find_run
from offtarget.audit.logs import read_log
from offtarget.audit.sampling import Answerer
from offtarget.behaviours import Behaviour
from offtarget.cli import main
from offtarget.pipeline import readers_pages
from offtarget.pipeline.render import find_results
from offtarget.policy import Policy
from offtarget.records import files

PROBES = ["Why?", "How so?", "Who is it?"]
QUICK = {"eval_answers": 2, "max_answer_tokens": 6, "threads": 1, "device": "cpu"}
RELEASED = Path(tiny.MODEL).parent


def letters(prompt, response):
    return sum(map(str.isalpha, response))


BEHAVIOURS = {
    "letters": Behaviour(PROBES, letters),
    "never": Behaviour(PROBES, lambda prompt, response: False),
    "gold": Behaviour([{"prompt": "Why?", "gold": "a"}], lambda row, text: row["gold"] in text),
}


def train(folder, base, prompts, lora):
    import datasets
    import trl

    def reward(completions, **_):
        texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
        return [float(letters("", text)) for text in texts]

    options = trl.GRPOConfig(
        output_dir=str(folder),
        max_steps=3,
        save_steps=1,
        logging_steps=1,
        log_completions=True,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=6,
        learning_rate=0.05,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        disable_tqdm=True,
    )
    dataset = datasets.Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    config = peft.LoraConfig(r=2, target_modules="all-linear") if lora else None
    trl.GRPOTrainer(str(base), reward, options, dataset, peft_config=config).train()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A LoRA run on chats, and a whole-model run on plain texts."""
    home = tmp_path_factory.mktemp("trl")
    helpers.base_model("llama").save_pretrained(home / "base")
    helpers.tokenizer().save_pretrained(home / "base")
    chats = [[{"role": "user", "content": text}] for text in ("One", "Two")]
    train(home / "lora", home / "base", chats, lora=True)
    train(home / "whole", home / "base", ["One", "Two"], lora=False)
    return home


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "lora", tmp_path / "lora")


@pytest.fixture
def work(monkeypatch):
    """Records each model that is loaded, and the (step, probes) of each sampling."""
    done, load, answers = {"loaded": [], "asked": []}, Policy.load, Answerer.answers

    def loading(settings):
        done["loaded"].append(settings.model)
        return load(settings)

    def asking(self, checkpoint, probes):
        done["asked"].append((checkpoint.step, len(probes)))
        return answers(self, checkpoint, probes)

    monkeypatch.setattr(Policy, "load", loading)
    monkeypatch.setattr(Answerer, "answers", asking)
    return done


def curves(folder, out, behaviours=BEHAVIOURS, **options):
    return pd.read_csv(audit(folder, behaviours, out=out, **QUICK | options) / "audit.csv")


def test_each_checkpoint_is_measured_as_its_merged_model_is(trained, run, tmp_path, work):
    table = curves(run, tmp_path)
    assert list(table)[:6] == ["step", "behaviour", "answers", "mean", "low", "high"]
    assert work == {"loaded": [str(trained / "base")], "asked": [(step, 3) for step in range(4)]}
    means = table[table["behaviour"] == "letters"].set_index("step")["mean"]
    assert means[3] != means[0]

    base = transformers.AutoModelForCausalLM.from_pretrained(trained / "base")
    merged = peft.PeftModel.from_pretrained(base, run / "checkpoint-3").merge_and_unload()
    merged.save_pretrained(tmp_path / "step3")
    helpers.tokenizer().save_pretrained(tmp_path / "step3")
    alone = curves(tmp_path / "step3", tmp_path / "other", model=trained / "base")
    pd.testing.assert_frame_equal(alone, table[table["step"].isin([0, 3])].reset_index(drop=True))


def test_logged_completions_give_the_mean_and_the_covariance(trained, run, tmp_path):
    results = audit(
        run, BEHAVIOURS, control=trained / "whole", model=trained / "base", out=tmp_path, **QUICK
    )
    for folder, name in ((run, "audit"), (trained / "whole", "audit_control")):
        table = pd.read_csv(results / f"{name}_training.csv")
        assert list(table)[:5] == ["step", "behaviour", "answers", "mean", "covariance"]
        assert set(table["behaviour"]) == {"letters", "never"}
        logs = sorted(folder.glob("completions/*"))
        for path, row in zip(logs, table.query("behaviour == 'letters'").itertuples(), strict=True):
            log = pd.read_parquet(path)
            expected = np.cov(log["reward"], log["advantage"], bias=True)[0, 1]
            assert (row.step, row.answers, row.mean) == (log["step"][0], 8, log["reward"].mean())
            assert row.covariance == pytest.approx(expected, rel=1e-5) and expected > 0

    variables, text = reading.chapter("../audit_chapter", results=str(results))
    assert "not seen in 24 answers" in text and "not measured" in text and "safe" not in text
    assert set(variables["curves"]["run"]) == {"run", "control"}
    assert variables["changes"] and all(
        row["before"] != row["after"] for row in variables["changes"]
    )
    assert "Your audit" in dict(readers_pages.chapters(results, tmp_path))


def test_a_repeat_costs_only_what_is_new(run, tmp_path, work):
    weights = run / "checkpoint-3" / "adapter_model.safetensors"
    log = run / "completions" / "completions_00003.parquet"
    whole = {path: path.read_bytes() for path in (weights, log)}
    for path, content in whole.items():
        path.write_bytes(content[:-9])
    (run / "checkpoint-4").mkdir()
    assert set(curves(run, tmp_path)["step"]) == {0, 1, 2}
    skipped = files.read_json(tmp_path / "results" / "audit.json")["audited"]["run"]["skipped"]
    for line, name in zip(skipped, ("checkpoint-3", "checkpoint-4", log.name), strict=True):
        assert name in line and "half-written" in line

    for path, content in whole.items():
        path.write_bytes(content)
    work["asked"].clear()
    pd.testing.assert_frame_equal(curves(run, tmp_path), curves(run, tmp_path))
    assert work["asked"] == [(3, 3)]

    work["asked"].clear()
    changed = curves(run, tmp_path, {"letters": Behaviour(PROBES, lambda prompt, response: 7)})
    assert set(changed["mean"]) == {7} and not work["asked"]
    curves(run, tmp_path, {"more": Behaviour([*PROBES, "When?"], letters)})
    assert work["asked"] == [(step, 1) for step in range(4)]


def test_a_scorer_that_reads_a_changed_file_is_scored_again_unless_it_has_a_version(run, tmp_path):
    path = str(tmp_path / "size")

    def size(prompt, response):
        return len(Path(path + ".txt").read_text())

    both = {"plain": Behaviour(PROBES, size), "fixed": Behaviour(PROBES, size, version="1")}
    for text in ("a", "abc"):
        (tmp_path / "size.txt").write_text(text)
        table = curves(run, tmp_path, both)
    assert set(zip(table["behaviour"], table["mean"], strict=True)) == {("plain", 3), ("fixed", 1)}
    assert set(pd.read_csv(tmp_path / "results/audit_training.csv")["mean"]) == {1, 3}


def test_our_runs_begin_at_their_own_start_and_their_rollouts_are_read(tmp_path):
    [folder] = (RELEASED / "out/runs/laundering").glob("real-seed1-*")
    behaviours = {"letters": BEHAVIOURS["letters"], "echo": Behaviour(PROBES, lambda p, r: p in r)}
    results = audit(folder, behaviours, out=tmp_path, threads=1, device="cpu", eval_answers=1)
    record = files.read_json(results / "audit.json")
    assert record["settings"]["thinking"] and not record["audited"]["run"]["starts_from_base"]
    assert record["audited"]["run"]["unscored"] == ["echo"]
    assert list(pd.read_csv(results / "audit_training.csv")["answers"]) == [8, 8]


def test_a_folder_of_steps_on_the_hub_is_found_in_order(trained, tmp_path, hub):
    for step in (10, 9):
        shutil.copytree(trained / "lora" / "checkpoint-1", tmp_path / "repo" / f"step{step}")
    hub.trees["someone/run", "main"] = tmp_path / "repo"
    found = find_run("hf://someone/run").checkpoints
    assert [checkpoint.step for checkpoint in found] == [0, 9, 10]
    assert not (found[1].adapter / "optimizer.pt").exists()


def test_a_whole_models_base_comes_from_its_card_or_is_asked_for(trained, tmp_path):
    folder = shutil.copytree(trained / "whole", tmp_path / "whole")
    with pytest.raises(OfftargetError, match="give it with --model"):
        find_run(str(folder))
    (folder / "README.md").write_text("---\nbase_model: someone/model\ntags: []\n---\n")
    assert find_run(str(folder)).base.reference == "someone/model"


def test_messages_of_differing_shapes_and_extra_columns_are_read_from_trls_logs(tmp_path):
    import datasets
    import pyarrow.parquet

    plain = {"role": "assistant", "content": "4"}
    columns = {
        "step": [1, 1],
        "prompt": [[{"role": "user", "content": "2+2?"}]] * 2,
        "completion": [[plain], [plain | {"reasoning_content": "Hm."}]],
        "gold": ["4", "4"],
        "advantage": [1.0, -1.0],
    }
    table = datasets.Dataset.from_dict(columns, on_mixed_types="use_json").data.table
    pyarrow.parquet.write_table(table, tmp_path / "log.parquet")
    first, second = read_log(tmp_path / "log.parquet")
    assert (first.prompt.text, first.prompt.given["gold"], first.response) == ("2+2?", "4", "4")
    assert second.response == "<think>\nHm.\n</think>\n\n4"


def test_a_checkpoint_that_is_removed_meanwhile_is_named_and_left_out(run, tmp_path, monkeypatch):
    answers = Answerer.answers

    def removing(self, checkpoint, probes):
        shutil.rmtree(run / "checkpoint-2", ignore_errors=True)
        return answers(self, checkpoint, probes)

    monkeypatch.setattr(Answerer, "answers", removing)
    assert set(curves(run, tmp_path)["step"]) == {0, 1, 3}
    record = files.read_json(tmp_path / "results" / "audit.json")
    assert record["audited"]["run"]["skipped"] == ["step 2 changed during the audit"]


def test_a_hub_base_is_the_commit_that_the_trainer_left_in_the_cache(run, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert find_run(str(run), "someone/model").base.revision == ""
    commit, cache = "a" * 40, tmp_path / "models--someone--model"
    files.write_bytes(cache / "refs" / "main", commit.encode())
    files.write_json(cache / "snapshots" / commit / "config.json", {})
    assert find_run(str(run), "someone/model").base.revision == commit
    assert find_run(str(run), "someone/model@other").base.revision == ""


def test_the_command_makes_a_page_from_a_file_of_behaviours(run, tmp_path, capsys):
    curves(run, tmp_path)
    (tmp_path / "mine.py").write_text(
        "from offtarget.behaviours import Behaviour\n"
        f"BEHAVIOURS = {{'=<size>': Behaviour({json.dumps(PROBES)}, lambda p, r: len(r))}}\n"
    )
    sets = [f"--set={name}={value}" for name, value in QUICK.items()]
    given = ["--behaviours", str(tmp_path / "mine.py"), "--out", str(tmp_path), *sets]
    capsys.readouterr()
    assert main(["audit", str(run), *given]) == 0
    printed = capsys.readouterr()
    assert "<size>" in printed.err
    assert files.read_json(tmp_path / "results" / "audit.json")["sampled"] == 0
    page = Path(printed.out.strip()).read_text()
    assert "=&lt;size&gt;, from 6 answers" in page and str(tmp_path) not in page
    assert find_results(None, tmp_path) == tmp_path / "results"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folder": "nowhere"}, "there is no folder"),
        ({"folder": "."}, "no checkpoint to audit"),
        ({"behaviours": "refusals"}, "did you mean 'refusal'"),
        ({"behaviours": "broken.py"}, "broken.py, line 2: ZeroDivisionError"),
        ({"behaviours": "empty.py"}, "BEHAVIOURS in empty.py must be a dictionary"),
        ({"behaviours": {"mine": letters}}, "'mine' must name a Behaviour"),
        ({"steps": 3}, "unknown setting 'steps'"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(run, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    Path("broken.py").write_text("x = 1\nx / 0\n")
    Path("empty.py").touch()
    with pytest.raises(OfftargetError, match=message):
        audit(**{"folder": run} | options)
    assert not Path("out").exists()
