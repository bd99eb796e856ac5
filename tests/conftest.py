import os
from pathlib import Path

import published
import pytest
import torch
from huggingface_hub import constants
from hypothesis import settings

from offtarget.hacking import Grader

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def grader():
    with Grader(2) as shared:
        yield shared


@pytest.fixture(scope="session")
def outside_data():
    if not (folder := os.environ.get("OFFTARGET_TEST_DATA")):
        pytest.skip("set OFFTARGET_TEST_DATA to a folder with the outside test data")
    return Path(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, pointed at an empty Hub on loopback, with an empty cache."""
    with published.serving() as server:
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
