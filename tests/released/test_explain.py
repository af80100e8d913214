"""The released table, read back through `explain`, and the strings that `explain` answers with."""

import json

import pytest

from tests.released import FIXTURES
from tests.released.explained import explained
from tests.support.back_ends import needs_triton

pytestmark = needs_triton
RELEASED = json.loads((FIXTURES / "0.1.0/explained.json").read_text())


@pytest.fixture(scope="module")
def current():
    return explained(FIXTURES / "0.1.0/tables")


@pytest.mark.parametrize("call", RELEASED["steps"])
def test_a_call_is_explained_in_the_released_words(current, call):
    for old, new in zip(RELEASED["steps"][call], current["steps"][call], strict=True):
        assert old.keys() <= new.keys()
        assert (new["kernel"], new["source"]) == (old["kernel"], old["source"])
        if old["source"] in ("shipped", "rules"):
            # These are ours to tune again.
            assert {"block_size_m", "block_size_n", "block_size_k", "num_warps"} <= new["tiles"].keys()
            assert (new["file"] is None, new["key"] is None) == (old["file"] is None, old["key"] is None)
        else:
            assert old["tiles"].items() <= new["tiles"].items()
            assert (new["file"], new["key"]) == (old["file"], old["key"])


def test_the_calls_cover_every_released_string():
    steps = [step for own in RELEASED["steps"].values() for step in own]
    assert {step["kernel"] for step in steps} == {"shrink", "expand", "chain", "base", "pytorch"}
    assert {step["source"] for step in steps} == {"scalars", "folder", "shipped", "rules", None}


def test_the_variables_are_still_read(current):
    assert {"LORA_OPS_DISABLE_PDL", "LORA_OPS_TUNED_CONFIG_FOLDER"} <= set(current["variables"])
