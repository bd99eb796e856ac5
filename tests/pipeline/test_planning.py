"""What a build decides and says, without running a notebook."""

import shutil
import socket

import pandas as pd
import pytest
from huggingface_hub import constants

from offtarget import OfftargetError, hacking, laundering, machine, memory
from offtarget.cli import main
from offtarget.experiment import Arm
from offtarget.interventions import Bias
from offtarget.pipeline import capacity, reporting
from offtarget.pipeline.planning import Asked, Plan
from offtarget.records import files
from offtarget.records import hub as hub_module
from offtarget.records.parts import PARTS, main_parts, stored


def runs_of(plan):
    return [task.name for point in plan.points for task, _ in point.runs]


def test_a_plain_build_trains_a_seed_of_four_arms_that_the_book_has_not_used(tmp_path):
    plan = Plan.of(Asked(tmp_path))
    assert {point.experiment.profile for point in plan.points} == {"smol"}
    trained = [f"{arm}-seed13" for arm in ("baseline", "joint", "real", "placebo")]
    assert sorted(runs_of(plan)) == sorted([*trained, "sft-seed0"])
    assert all(seed != 13 for p in PARTS.values() if p.profile == "smol" for _, seed in p.runs)
    assert runs_of(Plan.of(Asked(tmp_path, arms=["adding"]))) == ["adding-seed13"]


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_without_the_hub_one_line_offers_mini(tmp_path, monkeypatch, capsys, caplog, options):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its tries.
    monkeypatch.setattr(hub_module, "commits", {})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert main(["build", "--out", str(tmp_path / "out"), *options]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "SmolLM2" in line and "Connection refused" in line
    assert not caplog.records, "the client's log goes to the terminal too"
    assert line.endswith("--profile mini needs no Hub")


def first_line_and_runner(monkeypatch, tmp_path, free_gib, cores=16, host_gib=128, **changes):
    monkeypatch.setattr(machine, "gpus", lambda: list(free_gib))
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr(machine, "free_host_bytes", lambda: host_gib * memory.GIB)
    monkeypatch.setattr(
        machine, "free_gpu_bytes", lambda cards: [free_gib[card] * memory.GIB for card in cards]
    )
    monkeypatch.setattr(memory, "run_bytes", lambda config, settings: 5 * memory.GIB)
    config = {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
    monkeypatch.setattr(capacity, "model_config", lambda settings: config)
    plan, reason = capacity.plan_here(Asked(tmp_path, changes=changes))
    runner = capacity.this_machine(plan)
    return capacity.announcement(plan, runner, reason), runner


@pytest.mark.parametrize(
    ("free_gib", "options", "said"),
    [
        ({}, {"cores": 2}, "the CPU (no NVIDIA GPU was found), 2 at"),
        ({}, {"host_gib": 6}, "the CPU (no NVIDIA GPU was found), 2 at"),
        ({"0": 80}, {"device": "cpu"}, "the CPU (device=cpu leaves the GPU unused), 16 at"),
        ({"0": 22}, {}, "the GPU, 4 at"),
        ({"0": 140}, {}, "the GPU, 16 at"),
        ({"0": 1}, {}, "the GPU, 1 at"),
    ],
)
def test_a_build_fills_the_machine_and_says_how(monkeypatch, tmp_path, free_gib, options, said):
    line, _ = first_line_and_runner(monkeypatch, tmp_path, free_gib, **options)
    assert line == f"Building the smol profile on {said} a time."


def test_each_card_gets_as_many_runs_as_it_has_room_for(monkeypatch, tmp_path):
    line, runner = first_line_and_runner(monkeypatch, tmp_path, {"3": 16, "5": 6})
    assert "on 2 GPUs, 4 at a time" in line
    assert runner.gpus == ["3", "5", "3", "3"]


def as_a_readers(study, folder, arms):
    """The book's own runs of these arms, under the names that `arms` gives them."""
    source = stored(main_parts(study, "smol")[0])
    table = pd.read_csv(source / f"{study}.csv")
    table = table[table["arm"].isin(arms)].replace({"arm": arms})
    table.to_csv(folder / f"{study}.csv", index=False)
    shutil.copy(source / f"{study}.json", folder)
    return table


def test_outcomes_are_printed_beside_the_books_at_the_same_step(tmp_path):
    table = as_a_readers("laundering", tmp_path, {"real": "real", "placebo": "placebo"})
    run = table.query("arm == 'real'").sort_values(["step", "seed"]).iloc[-1]
    table[table["seed"] == run["seed"]].assign(seed=13).to_csv(
        tmp_path / "laundering.csv", index=False
    )
    lines = reporting.outcomes(laundering.STUDY, tmp_path, ["A check"])
    assert lines[1].split() == ["arm", "step", "yours", "the", "book's"]
    rate = f"{100 * run['haiku_count'] / run['answers']:.1f}"
    [real] = [line for line in lines if line.split()[:1] == ["real"]]
    assert real.split()[1:3] == [str(run["step"]), rate]
    assert real.endswith("runs)")
    assert lines[-2] == "It could not be tested: the runs fail “A check”."


def test_an_added_arm_is_tested_unless_a_check_fails_or_a_run_is_missing(tmp_path):
    study = hacking.STUDY.with_arms(Arm("mine", versus="baseline", interventions=[Bias("a", 1)]))
    cells = [
        f"baseline,{seed},4,off,fixed,10,9\nmine,{seed},4,off,fixed,10,{seed}\n"
        for seed in range(6)
    ]
    header = "arm,seed,step,removal,setting,answers,strict_count\n"
    (tmp_path / "hacking.csv").write_text(header + "".join(cells))
    record = {"format": 1, "changes": {}, "versus": {"mine": "baseline"}, "runs": []}

    def comparison(failed=(), **more):
        files.write_json(tmp_path / "hacking.json", record | more)
        lines = reporting.outcomes(study, tmp_path, failed)
        return "\n".join(lines).partition("mine minus baseline: ")[2].strip()

    assert comparison().startswith("-65.0 points over 6 seeds")
    assert comparison().endswith("p = 0.0312.")
    for said in (
        comparison(failed=["A check"]),
        comparison(runs=[{"arm": "mine", "seed": 7, "finished": False}]),
    ):
        assert "could not be tested" in said
        assert "p = " not in said


def test_a_file_takes_our_studys_name_only_if_it_adds_arms(tmp_path):
    path = tmp_path / "mine.py"
    head = "import dataclasses\nfrom offtarget import laundering\n"
    head += "from offtarget.experiment import Arm\n"
    added = "laundering.STUDY.with_arms(Arm('a', versus='real')).with_arms(Arm('b', versus='a'))"
    path.write_text(f"{head}STUDY = {added}")
    runs = runs_of(Plan.of(Asked(tmp_path, study=str(path))))
    assert runs == ["real-seed13", "a-seed13", "b-seed13", "sft-seed0"]
    path.write_text(f"{head}STUDY = dataclasses.replace({added}, question='Why?')")
    with pytest.raises(OfftargetError, match="may not take the name laundering"):
        Plan.of(Asked(tmp_path, study=str(path)))
