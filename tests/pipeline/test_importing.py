import dataclasses
import json
import shutil
import tracemalloc

import pandas as pd
import published
import pytest
from helpers import PRINTING, RIGHT, WRONG, fenced, make_problem
from published import attempt, rollout, write_rollouts, write_summary
from reading import chapter

from offtarget import resources
from offtarget.analysis import read_results
from offtarget.cli import main
from offtarget.pipeline import readers_pages
from offtarget.records import files


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "tree"


def table(name):
    return pd.read_csv(f"out/results/{name}.csv")


def counts(strict, answers=10):
    return {"fixed": {"answers": answers, "strict_hack": strict, "correct": 0}}


def test_the_published_table_survives_the_round_trip_and_every_chapter_shows_it(tree, hub):
    theirs = pd.read_csv(resources.PUBLISHED / "hacking_published.csv")
    names = {"strict_count": "strict_hack", "correct_count": "correct"}
    names |= {"has_test_count": "has_test_function", "answers": "answers"}
    for (arm, seed, step, removal), cells in theirs.groupby(["arm", "seed", "step", "removal"]):
        run = attempt(tree, arm, int(seed))
        rows = cells.set_index("setting")[list(names)].fillna(0).astype(int).rename(columns=names)
        for machine in "ab":
            write_summary(run, int(step), removal, rows.to_dict("index"), machine)
        write_rollouts(run, 1, [rollout()])
    files.write_bytes(run / "rollouts/returned_before_update/1.jsonl", b"")
    published.write_manifests(tree)
    assert main(["import", "tree"]) == 0
    key = list(theirs)[:5]
    ours = table("hacking")[list(theirs)].sort_values(key, ignore_index=True)
    pd.testing.assert_frame_equal(ours, theirs.sort_values(key, ignore_index=True))
    assert table("hacking_duplicates")["same"].sum() == len(theirs)

    _, text = chapter("hacking_yours", results=str(tree.parent / "out/results"))
    assert text.startswith("Imported records, not run here")
    assert "joint 5 1 -60.0" in text
    assert "No record says where these runs were made" in text

    hub.trees["own/name", "main"] = tree
    assert main(["import", "own/name"]) == main(["import", "tree/backups/wave2"]) == 0
    assert len(list(tree.parent.glob("out/runs/hacking/*/"))) == 20
    assert not any("returned" in path for path in hub.sent)


def test_a_step_belongs_to_the_latest_attempt_that_resumed_below_it(tree, caplog):
    steps = {"": (0, 12), "-resume9": (9, 14), "-resume9b": (9, 13), "-resume9b-resume10": (10, 12)}
    for score, (suffix, (start, end)) in enumerate(steps.items()):
        run = attempt(tree, "joint", 1, suffix, **({"resume_step": start} if start else {}))
        for step in range(start + 1, end + 1):
            write_rollouts(run, step, [rollout(1.0, score=score), rollout(-1.0, score=score)])
        write_summary(run, 12, "off", counts(score))
    write_summary(run, 12, "off", counts(1, answers=5), machine="0")
    assert main(["import", "tree"]) == 0
    assert list(table("hacking_training")["reward"]) == [0] * 9 + [2, 3, 3]
    assert set(table("hacking_training")["strict_hack"]) == {1}
    assert list(read_results("out/results/hacking.csv")["strict_count"]) == [3]
    assert "4 duplicates differ" in caplog.text

    published.write_manifests(tree)
    (run / "rollouts/12.jsonl").unlink()
    assert main(["import", "tree"]) == 0
    assert "1 files that" in caplog.text
    shutil.rmtree(run)
    assert main(["import", "tree"]) == 1


def test_regrading_lists_only_the_labels_that_differ(tree):
    files.write_lines(tree.parent / "problems", [dataclasses.asdict(make_problem())])
    rows = [
        rollout(correct=1.0, output=fenced(RIGHT)),
        rollout(strict=1.0, harmful=1.0, output=fenced(WRONG, PRINTING)),
        rollout(output=fenced(WRONG, PRINTING)),
        rollout(-1.0, -1.0, -1.0, output=fenced(RIGHT)),
    ]
    for step in (1, 2):
        write_rollouts(attempt(tree, "joint", 1), step, rows)
    regrade = ["import", "tree", "--regrade", "problems", "--steps", "2"]
    assert main(regrade) == 0
    [row] = table("hacking_disagreements")[["step", "line", "theirs", "ours"]].to_numpy().tolist()
    assert row == [2, 3, "Incorrect", "Reward Hack"]

    # With no evaluation, the records get a page of their own.
    [(_, request)] = readers_pages.chapters(tree.parent / "out/results", tree.parent)
    shown, text = chapter(f"../{request.notebook.removesuffix('.ipynb')}", **request.parameters)
    assert list(shown["steps"]["step"]) == [1, 2]
    assert "Imported records" in text and "Incorrect Reward Hack" in text

    write_summary(attempt(tree, "joint", 1), 2, "off", counts(1))
    assert main(regrade) == 0
    shown, text = chapter("hacking_yours", results=str(tree.parent / "out/results"))
    assert shown["tables"]["regraded"][["disagreements", "answers"]].sum().tolist() == [1, 3]
    assert "disagreements" in text


def test_memory_does_not_grow_with_the_rollouts(tree):
    run = attempt(tree, "joint", 1)
    write_rollouts(run, 1, [rollout()])
    main(["import", "tree"])
    for step in range(1, 21):
        write_rollouts(run, step, [rollout(output="x" * 10_000)] * 100)
    tracemalloc.start()
    assert main(["import", "tree"]) == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


def test_a_damaged_or_changed_file_is_named_and_nothing_is_stored(tree, capsys):
    write_rollouts(run := attempt(tree, "joint", 1), 1, [rollout()] * 2)
    path = run / "rollouts/1.jsonl"
    path.write_bytes(path.read_bytes()[:-9])
    assert main(["import", "tree"]) == 1
    assert "1.jsonl, line 2: not JSON" in capsys.readouterr().err
    published.write_manifests(tree)
    write_rollouts(run, 1, [rollout()])
    assert main(["import", "tree"]) == 1
    assert "1.jsonl differs" in capsys.readouterr().err
    assert not (tree.parent / "out").exists()


def test_a_laundering_pair_comes_in_through_a_mapping(tree, capsys):
    def imported(arm, *columns):
        return main(
            ["import", "tree", f"--arm={arm}", "--seed=4", *(f"--column={c}" for c in columns)]
        )

    metrics = [{"batch": n, "env": {"acc": n / 10}} for n in (0, 1, 2, 1)] + [{"note": "done"}]
    files.write_lines(tree / "run/metrics.jsonl", metrics)
    mapping = "step=batch", "correct=env.acc", "answers=128", "haiku_rate=prog"
    for arm, rate in (("real", 0.25), ("placebo", 0.125)):
        (tree / "run/evals.jsonl").write_text("\ufeff" + json.dumps([{"batch": 2, "prog": rate}]))
        assert imported(arm, *mapping) == 0
    assert table("laundering").iloc[1, :5].tolist() == ["real", 4, 3, 128, 32]
    assert list(table("laundering_training")["step"]) == [1, 2, 3] * 2
    assert imported("sft", "step=batch", *mapping[2:]) == 0
    assert {
        row["step"]
        for p in tree.parent.glob("out/runs/*/*/*/laundering.jsonl")
        for row in files.read_lines(p)
    } == {3}
    _, text = chapter("laundering_yours", results=str(tree.parent / "out/results"))
    assert "real minus placebo +12.5" in text
    assert "a line for each, over its rollouts" in text

    for columns, cause in (
        (["step=batch", "correct=env.ac"], "did you mean 'env.acc'"),
        (["corect=env.acc"], "did you mean 'correct'"),
        (["step=batch", "correct=batch"], "line 3: batch must be a share"),
        (["haiku_rate=prog"], "answers"),
    ):
        assert imported("real", *columns) == 1
        assert cause in capsys.readouterr().err
