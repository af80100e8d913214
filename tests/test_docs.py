"""The examples in the docs that need no model."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "count"),
    [
        ("README.md", 1),
        ("docs/ops.md", 1),
        ("docs/moe.md", 1),
        ("docs/four-bit.md", 1),
        ("docs/vllm.md", 1),
        ("docs/routing.md", None),
    ],
)
def test_the_first_examples_of_a_page_run(page, count):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks[:count]), names)
    assert names["y"].isfinite().all()
    assert names["y"].any()
