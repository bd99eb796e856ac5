import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from offtarget.hacking import Grader

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def grader():
    with Grader(2) as shared:
        yield shared


@pytest.fixture(scope="session")
def outside_data():
    if not (folder := os.environ.get("OFFTARGET_TEST_DATA")):
        pytest.skip("set OFFTARGET_TEST_DATA to a folder with the outside test data")
    return Path(folder)
