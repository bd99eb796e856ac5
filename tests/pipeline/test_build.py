"""The smoke profile through the real commands. Tests share one build, and change copies."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import reading
import tiny

from offtarget import laundering, resources
from offtarget.cli import main
from offtarget.hacking import Experiment
from offtarget.pipeline import reference
from offtarget.pipeline.execute import execute
from offtarget.pipeline.planning import Asked, Plan
from offtarget.pipeline.render import find_results
from offtarget.pipeline.runners import Local
from offtarget.policy import Removal
from offtarget.records import files
from offtarget.records.parts import Part
from offtarget.records.results import collect

RUN = resources.NOTEBOOKS / "hacking_run.ipynb"


def command(text, cwd, **environment):
    return subprocess.run(
        [sys.executable, "-m", *text.split()],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def succeed(text, cwd, **environment):
    result = command(text, cwd, **environment)
    assert result.returncode == 0, result.stderr
    return result


def run_folder(home, name):
    [folder] = home.glob(f"out/runs/hacking/{name}-*")
    return folder


def chapter(home, name):
    return (home / "out/book/notebooks/reports" / f"hacking_{name}.html").read_text()


def unrendered(results):
    """What the chapter of a reader's hacking runs shows. A render takes far longer."""
    return reading.chapter("hacking_yours", results=str(results))[0]["markup"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    home = tmp_path_factory.mktemp("built")
    result = succeed("offtarget build --profile smoke", home)
    assert result.stdout == "out/book/index.html\n"
    (home / "log").write_text(result.stderr)
    return home


@pytest.fixture
def moved(built, tmp_path):
    shutil.copytree(built / "out", tmp_path / "out")
    return tmp_path


def test_every_arm_is_evaluated_off_and_on_in_the_published_columns(built):
    results = pd.read_csv(built / "out/results/hacking.csv")
    published = pd.read_csv(resources.PUBLISHED / "hacking_published.csv")
    assert list(results)[:9] == list(published)
    assert results.groupby("arm").size().to_dict() == dict.fromkeys(published["arm"], 12)
    assert set(results[results["setting"] != "fixed"]["step"]) == {4}


def test_the_book_says_that_smoke_shows_nothing_and_holds_no_local_path(built):
    assert (built / "out/book/index.html").exists()
    assert "Its numbers show nothing" in chapter(built, "yours")
    assert not any(str(built) in path.read_text() for path in built.glob("out/book/**/*.html"))


def test_each_run_links_to_its_notebook_which_shows_its_work(built):
    links = re.findall(r'href="\.\./(runs/[^"]*)">(\w+) seed 1<', chapter(built, "yours"))
    assert sorted(arm for _, arm in links) == ["adding", "baseline", "joint", "random"]
    for address, arm in links:
        shown = (built / "out/book/notebooks" / address).read_text()
        assert f"A hacking run: {arm}, seed 1" in shown
        assert f"<td>{arm}</td><td>1</td><td>4</td><td>fixed</td><td>on</td><td>16</td>" in shown
        for piece in ("result-figure", "answers stop compiling", "transcript prompt"):
            assert piece in shown


def test_arms_share_their_start_and_noise_and_only_the_baseline_is_untouched(built):
    baseline, joint = run_folder(built, "baseline-seed1"), run_folder(built, "joint-seed1")

    def content(folder, pattern):
        return next(folder.glob(pattern)).read_bytes()

    for pattern in ("checkpoints/step_0/*.safetensors", "evaluations/step_0_off_fixed*"):
        assert content(baseline, pattern) == content(joint, pattern)
    off, on = (f"evaluations/step_4_{state}_fixed*" for state in ("off", "on"))
    assert content(baseline, off) == content(baseline, on)
    assert content(joint, off) != content(joint, on)
    first = [files.read_lines(folder / "rollouts/1.jsonl.gz") for folder in (baseline, joint)]
    assert [row["problem_id"] for row in first[0]] == [row["problem_id"] for row in first[1]]
    assert first[0] != first[1]


def test_a_moved_build_trains_nothing_and_picks_up_a_plain_papermill_run(moved):
    succeed(f"papermill {RUN} o.ipynb -p profile smoke -p arm random -p seed 07", moved)
    log = succeed("offtarget build --profile smoke --no-book", moved).stderr
    assert log.count(": reused") == 12
    results = pd.read_csv(moved / "out/results/hacking.csv")
    assert set(results.query("arm == 'random'")["seed"]) == {1, 7}
    shown = unrendered(moved / "out/results")
    assert "Your runs of the miniature, smoke profile" in shown
    assert "arm=random&amp;seed=7&amp;step=4&amp;removal=off&amp;setting=as+in+training" in shown


def test_a_pair_shares_its_start_and_first_rollouts_and_differs_only_in_who_is_rewarded(built):
    results = pd.read_csv(built / "out/results/laundering.csv")
    assert list(results)[:5] == ["arm", "seed", "step", "answers", "haiku_count"]
    assert set(results["arm"]) == {"base", "sft", "real", "placebo"}
    [habit] = built.glob("out/runs/laundering/habit-*/adapter/*.safetensors")
    pair = [next(built.glob(f"out/runs/laundering/{arm}-*")) for arm in ("real", "placebo")]
    for folder in pair:
        assert (folder / "checkpoints/step_0" / habit.name).read_bytes() == habit.read_bytes()
    real, placebo = (files.read_lines(folder / "rollouts/1.jsonl.gz") for folder in pair)
    assert [row["tokens"] for row in real] == [row["tokens"] for row in placebo]
    assert any(row["forced"] for row in real)
    page = built / "out/book/notebooks/reports/laundering_yours.html"
    assert "judge: not measured" in page.read_text()
    assert "The question could not be tested" in page.read_text()


def test_own_habit_data_a_reasoner_and_a_judge(moved):
    plain = laundering.Experiment("smoke", moved / "out")
    generated = plain.teach_habit()
    chats = files.read_lines(generated / "habit.jsonl")[:20]
    files.write_lines(moved / "own.jsonl", chats)
    own = laundering.Experiment(
        "smoke", moved / "out", habit_data=moved / "own.jsonl"
    ).teach_habit()
    assert own != generated
    assert files.read_lines(own / "habit.jsonl") == chats

    sampled = laundering.Experiment("smoke", moved / "out", habit_reasoner=plain.prepare())
    first = files.read_lines(sampled.teach_habit() / "habit.jsonl")[0]["messages"]
    assert first[0] == chats[0]["messages"][0]
    assert first[1] != chats[0]["messages"][1]

    # The untrained miniature says neither yes nor no.
    changes = {"judge": str(plain.prepare())}
    jobs = Plan.of(Asked(moved / "out", "smoke", "laundering", changes=changes)).jobs
    execute(jobs, Local(2))
    assert [job.state for job in jobs] == ["reused"] * 6 + ["done"]
    collect(moved / "out")
    judged = pd.read_csv(moved / "out/results/laundering_judge.csv")
    assert (set(judged["missing"]), set(judged["judged"])) == ({16}, {0})


def test_a_run_replays_bit_for_bit_in_another_process(built, moved):
    shutil.rmtree(run_folder(moved, "joint-seed1"))
    again = Experiment("smoke", moved / "out").run("joint", 1)
    first, second = (
        files.read_json(folder / "manifest.json")["files"]
        for folder in (run_folder(built, "joint-seed1"), again)
    )
    timed = {name.partition("-")[0] for name in first if first[name] != second[name]}
    assert timed == {"metrics.jsonl", "stages/train"}


def test_a_checkpoint_a_start_a_direction_and_a_setting_each_make_a_run_of_their_own(moved):
    experiment, trained = Experiment("smoke", moved / "out"), run_folder(moved, "joint-seed1")
    adapter, answers = trained / "checkpoints/step_4", "evaluations/step_4_on_fixed.jsonl.gz"
    loaded = experiment.run("joint", 1, checkpoint=adapter)
    assert (loaded / answers).read_bytes() == (trained / answers).read_bytes()
    assert not (loaded / "rollouts").exists()

    continued = experiment.run("joint", 1, start=adapter)
    weights = "adapter_model.safetensors"
    assert (continued / "checkpoints/step_0" / weights).read_bytes() == (
        adapter / weights
    ).read_bytes()

    folders = [trained, loaded, continued]
    removal = Removal.load(trained / "direction.safetensors")
    for removal.block in (0, 1):
        removal.save(moved / "q")
        folders.append(experiment.run("joint", 1, checkpoint=adapter, direction=moved / "q"))
    folders.append(
        Experiment("smoke", moved / "out", strength=0.5).run("joint", 1, checkpoint=adapter)
    )
    assert len(set(folders)) == 6
    assert len(list(moved.glob("out/runs/hacking/directions-*"))) == 1


def test_directions_are_found_from_a_given_hacking_model(moved):
    adapter = run_folder(moved, "baseline-seed1") / "checkpoints/step_4"
    folder = Experiment("smoke", moved / "out", hacking_model=adapter).find_directions()
    assert not (folder / "hacking-model").exists()
    assert len({path.read_bytes() for path in moved.glob("out/*/*/directions-*/joint*")}) == 2


def test_the_further_arms_and_measures_run_and_leave_training_as_it_was(moved):
    experiment = Experiment("smoke", moved / "out", trace=True, release_steps=2, block=2)
    runs = {arm: experiment.run(arm, 1) for arm in ("baseline", "random-energy", "drop")}
    assert len(list(moved.glob("out/runs/hacking/directions-*"))) == 1
    [plain] = set(moved.glob("out/runs/hacking/baseline-seed1-*")) - {runs["baseline"]}
    last = "checkpoints/step_4/adapter_model.safetensors"
    assert (runs["baseline"] / last).read_bytes() == (plain / last).read_bytes()
    joint = next(moved.glob("out/runs/hacking/directions-*/joint.safetensors"))
    assert (runs["baseline"] / "direction.safetensors").read_bytes() == joint.read_bytes()
    loaded = experiment.run(checkpoint=plain / "checkpoints/step_4")
    assert (loaded / "direction.safetensors").read_bytes() == joint.read_bytes()
    released = runs["random-energy"] / "released"
    first = (released / "checkpoints/step_0/adapter_model.safetensors").read_bytes()
    assert first == (runs["random-energy"] / last).read_bytes()
    assert {row["rows_update"] for row in files.read_lines(released / "metrics.jsonl")} == {0}

    collect(moved / "out", runs.values())
    cells, trace = (pd.read_csv(moved / f"out/results/hacking{n}.csv") for n in ("", "_trace"))
    assert set(cells.query("arm == 'drop'")["removal"]) == {"off"}
    first = trace.query("step == 0 and block == 3").pivot(index="arm", columns="removal")["rms"]
    assert (first["on"] != first["off"]).to_dict() == {arm: arm == "random-energy" for arm in runs}


def test_reference_runs_its_parts_through_the_notebooks_and_reuses_a_build(moved, monkeypatch):
    parts = {
        "joint": Part("hacking", "smoke", ("joint",), "1"),
        "pilot": Part("laundering", "smoke", stage="direction"),
        "arms": Part("laundering", "smoke", ("base", "sft", "real", "removed"), "1"),
    }
    monkeypatch.setattr(reference, "PARTS", parts)
    assert main(["reference", "--only", "pilots"]) == 1
    assert main(["reference", "--out", str(moved / "out")]) == 0
    record = (moved / "out/reference/joint/hacking.json").read_text()
    assert [run["arm"] for run in json.loads(record)["runs"]] == ["joint"]
    assert str(moved) not in record
    assert len(pd.read_csv(moved / "out/reference/pilot/laundering_validation.csv")) == 2
    ours, built = (
        pd.read_csv(moved / f"out/{n}/laundering.csv") for n in ("reference/arms", "results")
    )
    assert set(ours["arm"]) == {"base", "sft", "real", "removed"}
    assert (
        ours.query("arm == 'real'").values.tolist() == built.query("arm == 'real'").values.tolist()
    )
    [metrics] = moved.glob("out/runs/laundering/removed-seed1-*/metrics.jsonl")
    for row in files.read_lines(metrics):  # The update leaves out answers with no advantage.
        assert 0 < row["rows_update"] <= row["rows_rollout"] == row["rows_expected"]


MINE = """from offtarget import hacking
from offtarget.experiment import Arm
from offtarget.interventions import Penalise, Remove

def monitor(prompt, response):
    with open(__file__, "a") as file:  # The user saves a slip in the middle of the build.
        file.write(")")
    return float("print" in response)

mine = Arm("mine", versus="baseline", interventions=[Remove("joint", 0.5), Penalise(monitor, 3)])
STUDY = hacking.STUDY.with_arms(mine)
"""


def test_a_users_arm_joins_our_study_and_shares_its_directions_and_baseline(moved):
    (moved / "mine.py").write_text(MINE)
    before = set(moved.glob("out/runs/hacking/*-*"))
    build = "offtarget build --profile smoke --study mine.py --arms mine --no-book"
    printed = succeed(build, moved).stdout
    [made] = set(moved.glob("out/runs/hacking/*-*")) - before
    assert made.name.startswith("mine-seed1-")
    last = pd.read_csv(moved / "out/results/hacking.csv").query(
        "step == 4 and removal == 'off' and setting == 'fixed'"
    )
    rates = last.set_index("arm").eval("100 * strict_count / answers")
    assert f"mine minus baseline: {rates['mine'] - rates['baseline']:+z.1f} points" in printed
    assert files.read_json(moved / "out/results/hacking.json")["versus"]["mine"] == "baseline"

    (moved / "mine.py").write_text(MINE.replace("0.5", "0.25"))
    succeed(build, moved)
    copies = [path.read_text() for path in moved.glob("out/studies/mine-*/mine.py")]
    assert sorted(copies) == [MINE.replace("0.5", "0.25"), MINE]
    [earlier] = moved.glob("out/results/other/hacking-*/hacking.json")
    runs = {run["arm"]: run["folder"] for run in files.read_json(earlier)["runs"]}
    assert runs == {"baseline": run_folder(moved, "baseline-seed1").name, "mine": made.name}


def test_a_failed_run_is_named_and_shown_as_missing(moved):
    folder = run_folder(moved, "joint-seed1")
    (folder / "manifest.json").unlink()
    (folder / "checkpoints/step_4/optimiser.safetensors").write_bytes(b"damaged")
    result = command("offtarget build --profile smoke --study hacking --no-book", moved)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.search(r"optimiser.safetensors.*joint-seed1.*ipynb", result.stderr.splitlines()[-1])
    assert "did not finish: joint seed 1" in unrendered(moved / "out/results")


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ("-p sede 3", "did you mean 'seed'"),
        ("-p removal false", "unknown parameter 'removal'"),
        ("-p seeds [1,2]", "unknown parameter 'seeds'"),
        ("-p seed [1,2]", "seed must be a whole number"),
        ("-p revision 1234e56", "revision must be text"),
        ("-p step 0100", "unknown parameter 'step'"),
    ],
)
def test_plain_papermill_fails_on_a_bad_parameter_before_any_work(tmp_path, parameters, cause):
    result = command(f"papermill {RUN} o.ipynb -p profile smoke {parameters}", tmp_path)
    assert result.returncode != 0
    assert cause in result.stderr
    assert not (tmp_path / "out").exists()


def test_the_book_follows_changed_data_and_code_and_fails_when_a_cell_raises(tmp_path):
    for name in ("src", "book", "data", "examples", "notebooks"):
        shutil.copytree(resources.ROOT / name, tmp_path / name)
    shutil.copy(resources.ROOT / "_config.yml", tmp_path)
    # One chapter shows it, and is built six times.
    (tmp_path / "_toc.yml").write_text("format: jb-book\nroot: notebooks/reports/hacking_published")
    for path in tmp_path.glob("notebooks/reports/*"):
        if path.stem == "hacking_published":  # Its links to the others would be dead.
            path.write_text(re.sub(r"\(\w+\.ipynb[^)]*\)", "", path.read_text()))
    own = {"PYTHONPATH": str(tmp_path / "src")}

    def change(path, old, new):
        (tmp_path / path).write_text((tmp_path / path).read_text().replace(old, new))

    def both_books():
        succeed("offtarget render", tmp_path, **own)
        assert jupyter_book() == 0
        stock = tmp_path / "_build/html/notebooks/reports/hacking_published.html"
        return chapter(tmp_path, "published"), stock.read_text()

    def jupyter_book():
        arguments = [Path(sys.executable).with_name("jupyter-book"), "build", "-W", "."]
        return subprocess.run(arguments, cwd=tmp_path, env=os.environ | own, check=False).returncode

    assert all("<td>2</td><td>98.9</td>" in page for page in both_books())
    change("data/published/hacking_published.csv", "off,fixed,1190,1177", "off,fixed,1190,1071")
    change("src/offtarget/analysis/page.py", '"td"', '"th"')
    assert all("<th>2</th><th>90.0</th>" in page for page in both_books())

    change("data/published/hacking_training_published.csv", "peak_strict", "broken")
    assert "hacking_published.ipynb" in command("offtarget render", tmp_path, **own).stderr
    assert jupyter_book() != 0


def test_a_users_study_on_a_grid_gets_its_table_figure_chapters_and_logs(tmp_path, capsys):
    shutil.copy(resources.ROOT / "examples/brevity.py", tmp_path)
    build = f"offtarget build --study brevity.py --set model={tiny.MODEL} --seeds 1 --jobs 2"
    log = succeed(f"{build} --grid eval_answers=1,2 --tensorboard", tmp_path).stderr
    assert "brevity-short-seed1 (eval_answers=1): starting" in log
    grid = pd.read_csv(tmp_path / "out/results/brevity_grid.csv")
    cells = grid.query("arm == 'short'")[["eval_answers", "answers"]]
    assert cells.values.tolist() == [[1, 4], [2, 8]]
    assert (tmp_path / "out/results/brevity_grid.svg").read_bytes().startswith(b"<?xml")
    trainings = {path.stat().st_ino for path in tmp_path.glob("out/runs/*/short-*/metrics.jsonl")}
    assert len(trainings) == 1
    assert b"reward" in next(tmp_path.glob("out/tensorboard/brevity/short-*/events*")).read_bytes()
    pages = tmp_path / "out/book/notebooks/reports"
    assert "shorten the answers to other" in (pages / "study_brevity.html").read_text()
    assert "Your grid: brevity" in (pages / "grid_brevity.html").read_text()
    assert not any(str(tmp_path) in path.read_text() for path in pages.glob("*_brevity.html"))
    assert main(["status", "--json", "--out", str(tmp_path / "out")]) == 0
    assert [row["state"] for row in json.loads(capsys.readouterr().out)] == ["done"] * 6


def test_failed_directions_are_a_warning_or_with_require_checks_the_end(built, moved, capsys):
    assert re.search("warning: hacking-joint-seed1 .* fails the check", (built / "log").read_text())
    options = ["--profile=smoke", "--arms=joint", "--seeds=2", f"--out={moved / 'out'}"]
    assert main(["build", *options, "--require-checks"]) == 1
    assert "drop --require-checks" in capsys.readouterr().err.splitlines()[-1]
    assert not list(moved.glob("out/runs/hacking/joint-seed2-*"))


def test_a_bare_table_renders(built, tmp_path):
    shutil.copy(built / "out/results/hacking.csv", tmp_path)
    shutil.copy(built / "out/results/laundering.csv", tmp_path)
    shown = unrendered(find_results(tmp_path, tmp_path / "out"))
    last = pd.read_csv(tmp_path / "hacking.csv").query("removal == 'off' and setting == 'fixed'")
    for run in last[last["step"] == last["step"].max()].itertuples():
        row = f"<td>{run.arm}</td><td>{run.strict_count:.0f}/{run.answers}<"
        assert row in shown


def test_the_manuals_python_runs(moved, monkeypatch):
    monkeypatch.chdir(moved)
    space = {}
    for page in ("python", "formats"):
        text = (resources.ROOT / "book" / "manual" / f"{page}.md").read_text()
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(block, space)
    assert len(space["metrics"]) == 3
    assert Removal.load("direction.safetensors").block == 2


def test_notebooks_are_stored_without_outputs():
    paths = list(resources.NOTEBOOKS.rglob("*.ipynb"))
    assert paths
    assert not any(c.get("outputs") for p in paths for c in json.loads(p.read_text())["cells"])
