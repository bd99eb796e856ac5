import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import pytest
from huggingface_hub import HfApi, _tree_cache, constants
from hypothesis import given
from hypothesis import strategies as st

from offtarget import OfftargetError
from offtarget.records import files
from offtarget.records.hub import Source, commits
from offtarget.records.references import (
    config_folder,
    missing_bytes,
    model_folder,
    pinned_file,
    resolved,
)

HASH = hashlib.sha256(b"problems").hexdigest()


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "file").write_bytes(b"problems")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/file"
        server.shutdown()


def test_a_download_is_checked_and_kept(address, tmp_path):
    assert pinned_file(f"{address}#sha256={HASH}").read_bytes() == b"problems"
    (tmp_path / "file").unlink()
    assert pinned_file(f"{address}#sha256={HASH}").read_bytes() == b"problems"


def test_a_wrong_or_absent_hash_is_refused(address, tmp_path):
    for location in (address, tmp_path / "file"):
        with pytest.raises(OfftargetError, match=f"has SHA-256 {HASH}"):
            pinned_file(f"{location}#sha256={'0' * 64}")
    with pytest.raises(OfftargetError, match="needs its hash"):
        pinned_file(address)
    with pytest.raises(OfftargetError, match="cannot download"):
        pinned_file(f"{address}-absent#sha256={HASH}")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    "text",
    [
        "hf://own/name@v1/a/b",
        "own/name@v1/a/b/",
        "own/name/a/b@v1",
        "https://huggingface.co/own/name/tree/v1/a/b",
    ],
)
def test_a_hub_reference_in_each_spelling(text):
    assert Source.parse(text) == Source(Path("a/b"), "own/name", "v1")


@given(
    st.sampled_from(["", "v1", "refs/pr/3", "a/b", "1234e56"]),
    st.lists(st.sampled_from(["a", "step_1", "x y"]), max_size=3),
    st.booleans(),
)
def test_a_source_reads_back_from_its_text(revision, parts, dataset):
    source = Source(Path(*parts), "own/name", revision, dataset)
    assert Source.parse(str(source)) == source


def test_a_mistyped_local_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    assert not any(Source.parse(t).repository for t in ("out/runs/x", "./a/b/c", "/a/b", "~/a/b"))
    with pytest.raises(OfftargetError, match=r"no file at data/train\.jsonl"):
        pinned_file("data/train.jsonl")


def test_a_file_comes_from_a_dataset_at_its_revision(hub, tmp_path):
    for revision in ("main", "old"):
        for name in ("p[1].jsonl", "other.jsonl"):
            files.write_bytes(tmp_path / revision / "data" / name, revision.encode())
        hub.trees["datasets/own/name", revision] = tmp_path / revision
    reference = "hf://datasets/own/name@old/data/p[1].jsonl"
    assert missing_bytes("file", reference) == 3
    assert pinned_file(reference).read_bytes() == b"old"
    assert missing_bytes("file", reference) == 0
    assert hub.sent == ["data/p[1].jsonl"]
    for absent in ("datasets/own/name/data/absent", "datasets/own/name@new/data/other.jsonl"):
        with pytest.raises(OfftargetError, match="own/name"):
            pinned_file(absent)


@pytest.fixture
def model(hub, tmp_path):
    for version in ("first", "later"):
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            files.write_bytes(tmp_path / version / name, version.encode())
    hub.trees["own/name", "main"] = hub.trees["own/name", "v1"] = tmp_path / "first"
    return "own/name"


def test_twenty_runs_ask_the_hub_no_more_than_one_does(hub, model):
    for downloaded in (False, True):
        asked = []
        for _ in range(20):
            assert missing_bytes("model", model) == (0 if downloaded else 15)
            if downloaded:
                model_folder(model)
            asked.append(len(hub.asked))
        assert len(set(asked)) == 1
        model_folder(model)
    assert len(hub.asked) <= 2 + 2 * 3  # The commit, its listing, and two for each file.


def test_a_branch_that_moves_is_followed_only_by_the_next_build(hub, model, tmp_path):
    commit = resolved(model)
    assert commit == resolved(f"hf://{model}/config.json#sha256={HASH}", "v1")
    hub.trees[model, "main"] = tmp_path / "later"
    assert (model_folder(model).name, resolved(model)) == (commit, commit)
    assert (model_folder(model) / "config.json").read_text() == "first"
    commits.clear()
    assert (model_folder(model) / "config.json").read_text() == "later"
    assert resolved(model) != commit
    for other in (str(tmp_path), "miniature", f"http://127.0.0.1/file#sha256={HASH}"):
        assert resolved(other) == ""


def test_the_cache_serves_offline_and_for_a_dry_run(hub, model, monkeypatch):
    def offline(call, *arguments):
        commits.clear()
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            before, result = len(hub.asked), call(*arguments)
        assert len(hub.asked) == before
        return result

    with pytest.raises(OfftargetError, match="the Hub did not give it"):
        offline(missing_bytes, "model", model)
    config_folder(model)
    assert offline(missing_bytes, "model", model) == 10
    folder = model_folder(model)
    for _ in ("as we cached it", "as transformers would, with no listing"):
        assert offline(missing_bytes, "model", model) == 0
        assert offline(model_folder, model) == folder
        assert offline(resolved, model) == folder.name
        shutil.rmtree(folder.parents[1] / "trees", ignore_errors=True)
        _tree_cache._IN_MEMORY_TREE_CACHE.clear()


def test_the_real_hub_gives_a_models_shape_without_its_weights(tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    try:
        HfApi().model_info(name, timeout=10)
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {type(error).__name__}")
    assert files.read_json(config_folder(f"hf://{name}@main") / "config.json")["hidden_size"] == 576
    assert 2e8 < missing_bytes("model", name) < 4e8
