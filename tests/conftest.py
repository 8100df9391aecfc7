import os

import pytest

from .support import Shell


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    os.environ["EINSUM_CACHE_DIR"] = str(tmp_path_factory.mktemp("einsum-cache"))
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton-cache"))


@pytest.fixture
def shell(tmp_path):
    """With no GPU in sight, so that these tests mean the same on every machine."""
    return Shell(tmp_path, CUDA_VISIBLE_DEVICES="")
