"""Each release's table, read back through `explain`, and the strings that `explain` answers with."""

import functools
import json

import pytest

from tests.released import FIXTURES, RELEASES
from tests.released.explained import explained
from tests.support.back_ends import needs_triton

pytestmark = needs_triton
RELEASED = {
    release: json.loads((FIXTURES / release / "explained.json").read_text())["steps"] for release in RELEASES
}

# 0.2.0 ignored a table's split for the shrink beside the persistent GEMM.
NOW_READ = {("0.2.0", f"layers[{index}].rows.512.linear.shrink"): {"split": 2} for index in (0, 2)}


@functools.cache
def current(release):
    return explained(FIXTURES / release / "tables")


@pytest.mark.parametrize(
    ("release", "call"), [(release, call) for release in RELEASES for call in RELEASED[release]]
)
def test_a_call_is_explained_in_the_released_words(release, call):
    for old, new in zip(RELEASED[release][call], current(release)["steps"][call], strict=True):
        assert old.get("projection") == new.get("projection")
        assert old.keys() <= new.keys()
        assert (new["kernel"], new["source"]) == (old["kernel"], old["source"])
        if old["source"] in ("shipped", "rules"):
            # These are ours to tune again.
            fields = {"block_size_m", "block_size_n", "block_size_k", "num_warps"}
            assert fields & old["tiles"].keys() <= new["tiles"].keys()
            assert (new["file"] is None, new["key"] is None) == (old["file"] is None, old["key"] is None)
        else:
            assert (old["tiles"] | NOW_READ.get((release, old["key"]), {})).items() <= new["tiles"].items()
            assert (new["file"], new["key"]) == (old["file"], old["key"])


def test_the_calls_cover_every_released_string():
    steps = [step for call in RELEASED["0.3.0"].values() for step in call]
    assert {step["kernel"] for step in steps} == {
        "shrink",
        "expand",
        "chain",
        "base",
        "persistent",
        "packed",
        "unpack",
        "gemm",
        "pytorch",
    }
    assert {step["source"] for step in steps} == {"scalars", "folder", "shipped", "rules", None}


@pytest.mark.parametrize("release", RELEASES)
def test_the_variables_are_still_read(release):
    released = json.loads((FIXTURES / release / "explained.json").read_text())["variables"]
    assert set(released) <= set(current(release)["variables"])
