import pytest

from offtarget import OfftargetError
from offtarget.records import files
from offtarget.records.folders import Folder, write_table
from offtarget.records.results import collect


def make_run(out, seed, experiment="a", count=1, finished=True, **inputs):
    folder = Folder.under(
        out / "runs" / "hacking", f"joint-seed{seed}", {"inputs": inputs, "of": [experiment, count]}
    )
    facts = dict.fromkeys(("origin", "hardware", "sandbox", "profile", "changes", "settings"), "")
    names = {"kind": "run", "study": "hacking", "arm": "joint", "seed": seed, "uses": []}
    folder.begin(facts | names | {"experiment": experiment})
    write_table(folder.path, "hacking", [{"seed": seed, "count": count}])
    if finished:
        folder.finish()
    return folder.path


def tables(out):
    return [path.read_text().split()[1:] for path in sorted(out.glob("results/**/hacking.csv"))]


@pytest.mark.parametrize("other", [{"experiment": "b", "seed": 3}, {"seed": 1}])
def test_other_settings_or_a_second_run_of_one_seed_get_their_own_table(tmp_path, other):
    first = make_run(tmp_path, 1)
    make_run(tmp_path, 2)
    make_run(tmp_path, count=9, **other)
    for _ in range(2):
        collect(tmp_path, [first])
        assert tables(tmp_path) == [["1,1", "2,1"], [f"{other['seed']},9"]]


def test_a_loaded_checkpoint_does_not_displace_the_trained_run(tmp_path):
    make_run(tmp_path, 1)
    loaded = make_run(tmp_path, 1, count=9, checkpoint="x")
    collect(tmp_path)
    assert tables(tmp_path) == [["1,1"], ["1,9"]]
    collect(tmp_path, [loaded])
    assert tables(tmp_path) == [["1,9"], ["1,1"]]


def test_an_unfinished_run_is_listed_but_gives_no_rows(tmp_path):
    make_run(tmp_path, 1)
    make_run(tmp_path, 2, finished=False)
    collect(tmp_path)
    assert tables(tmp_path) == [["1,1"]]
    runs = files.read_json(tmp_path / "results" / "hacking.json")["runs"]
    assert [run["finished"] for run in runs] == [True, False]


def test_a_later_format_is_refused(tmp_path):
    record = make_run(tmp_path, 1) / "run.json"
    files.write_json(record, files.read_json(record) | {"format": 99})
    with pytest.raises(OfftargetError, match="upgrade offtarget"):
        collect(tmp_path)
