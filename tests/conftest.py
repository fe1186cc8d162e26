import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def private_disk_cache(tmp_path_factory):
    os.environ["JITSPEC_CACHE_DIR"] = str(tmp_path_factory.mktemp("code"))


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)
