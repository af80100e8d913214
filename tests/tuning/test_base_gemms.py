"""Which base GEMM `linear` gets on Hopper, and the entries of version 2 that choose it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Call, Op, Shape
from lora_ops.formats import QUANTIZATIONS
from lora_ops.kernels.gemm.persistent.strategy import PersistentLinear
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import lookup
from lora_ops.tuning.table_file import VERSION, Table, read_table, write_table
from tests.tuning.tables import H200, QKV, choose, layer_of, put, table_text

HOPPER = H200._replace(has_wgmma=True)
LARGE = QKV._replace(rows=8192)
shapes = st.builds(
    lambda *sizes, quantization: Shape(*sizes, 2, quantization=quantization),
    st.integers(1, 1100) | st.integers(1, 20000),
    st.sampled_from([4096, 14336, 896]),
    st.sampled_from([(4096,), (14336, 14336), (50257,), (896, 128, 128)]),
    st.sampled_from([16, 64]),
    quantization=st.sampled_from(QUANTIZATIONS),
)


@pytest.mark.parametrize(
    ("rows", "rank", "strategy"),
    [
        (32, 16, SplitKLinear),
        (352, 64, ShrinkThenExpand),
        (512, 16, PersistentLinear),
        (2048, 64, PersistentLinear),
    ],
)
def test_the_heuristics(folder, rows, rank, strategy):
    assert choose(Op.LINEAR, QKV._replace(rows=rows, rank=rank), HOPPER).plan.strategy is strategy


@pytest.mark.parametrize(
    ("rows", "strategy"),
    [(160, SplitKLinear), (192, ShrinkThenExpand), (224, PersistentLinear), (256, PersistentLinear)],
)
def test_a_wide_layer_leaves_the_split_k_gemm_early(folder, rows, strategy):
    shape = QKV._replace(rows=rows, out_features=(14336, 14336))
    assert choose(Op.LINEAR, shape, HOPPER).plan.strategy is strategy


@given(shape=shapes, is_invariant=st.booleans())
def test_an_fp8_weight_gets_a_gemm_that_can_store_its_result(shape, is_invariant):
    query = lookup.Query(Call(Op.LINEAR, shape, 8), HOPPER, is_invariant=is_invariant)
    if sum(shape.out_features) % 8:
        query = query.without(PersistentLinear)
    plan = lookup.choose(query).plan
    assert plan.strategy.has_base_gemm
    assert shape.quantization != "fp8_block" or plan.main.block_size_m <= 128


def test_an_entry_serves_only_its_own_quantization(folder):
    layer = layer_of(LARGE, linear={"persistent": {"group_size_m": 77}}) | {"quantization": "fp8"}
    (folder / "mine.json").write_text(table_text(layer, lora_ops_table=2))
    for quantization in ("", *QUANTIZATIONS):
        plan = choose(Op.LINEAR, LARGE._replace(quantization=quantization), HOPPER).plan
        assert (plan.main.group_size_m == 77) == (quantization == "fp8")
    assert choose(Op.LINEAR, LARGE._replace(quantization="fp8")).plan.strategy is not PersistentLinear


def test_an_empty_entry_selects_pytorchs_gemm(folder):
    put(folder, layer_of(LARGE, linear={}))
    assert choose(Op.LINEAR, LARGE, HOPPER).plan.strategy is ShrinkThenExpand


@pytest.mark.parametrize(
    ("strategy", "quantization"), [(SplitKLinear, ""), (SplitKLinear, "fp8_block"), (PersistentLinear, "")]
)
def test_a_table_is_written_at_the_current_version(tmp_path, strategy, quantization):
    plan = Plan(strategy, Config(num_warps=8), main=Config(block_size_n=128))
    table = Table("sm90", {(Op.LINEAR, LARGE._replace(quantization=quantization)): plan})
    write_table(path := tmp_path / "table.json", table)
    assert read_table(path) == table
    assert json.loads(path.read_text())["lora_ops_table"] == VERSION
