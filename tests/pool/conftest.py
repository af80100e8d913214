import pytest

import lora_ops
from tests.pool.models import llama, save_adapter


@pytest.fixture(scope="package")
def base():
    """The same weights as `model`, never attached to."""
    return llama()


@pytest.fixture
def model():
    return llama()


@pytest.fixture(scope="package")
def sql(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("sql"))


@pytest.fixture(scope="package")
def chat(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("chat"), r=7, target_modules="all-linear")


@pytest.fixture
def pool(model, sql, chat):
    pool = lora_ops.attach(model, num_slots=3, max_rank=16)
    pool.load("sql", sql)
    pool.load("chat", chat)
    return pool
