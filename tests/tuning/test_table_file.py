import json
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Op, Shape
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.lora.fused_shrink_expand import FusedShrinkExpand
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import lookup
from lora_ops.tuning.table_file import VALUES, Table, file_name, read_table, write_table
from tests.tuning.tables import NONE, QKV, W13, layer_of, table_text

STORED = Path(__file__).with_name("version_1.json")


def configs(kernel):
    return st.builds(
        Config, **{name: st.sampled_from(values) | st.just(0) for name, values in VALUES[kernel].items()}
    )


@st.composite
def entries(draw):
    top_k = draw(st.sampled_from([0, 0, 8]))
    shape = Shape(
        rows=draw(st.integers(1, 9000)),
        in_features=draw(st.sampled_from([4096, 7])),
        out_features=draw(st.sampled_from([(64,), (64, 5, 5)])),
        rank=draw(st.sampled_from([16, 128, 512])),
        itemsize=draw(st.sampled_from([2, 4])),
        top_k=top_k,
        experts=draw(st.sampled_from([128, 1])) if top_k else 1,
        is_w2=top_k > 0 and draw(st.booleans()),
    ).rounded()
    op = Op.ADD if top_k else draw(st.sampled_from([Op.ADD, Op.LINEAR]))
    strategies = [FusedShrinkExpand] * (shape.rank <= 128) + [SplitKLinear] * (op is Op.LINEAR)
    strategy = draw(st.sampled_from([ShrinkThenExpand, *strategies * (shape.itemsize == 2)]))
    strategy_config = NONE if strategy is ShrinkThenExpand else draw(configs(strategy.key))
    return (op, shape), Plan(strategy, draw(configs("shrink")), draw(configs("expand")), strategy_config)


@given(gpu=st.text(min_size=1).filter(str.strip), plans=st.lists(entries(), max_size=12).map(dict))
def test_round_trip_in_any_order(tmp_path, gpu, plans):
    write_table(tmp_path / "one.json", Table(gpu, plans))
    write_table(tmp_path / "other.json", Table(gpu, dict(reversed(plans.items()))))
    assert read_table(tmp_path / "one.json") == Table(gpu, plans)
    assert (tmp_path / "one.json").read_bytes() == (tmp_path / "other.json").read_bytes()


def test_version_1_keeps_its_meaning():
    tall, experts = QKV._replace(rows=512), Shape(1, 768, (2048,), 32, 2, 8, 128)
    warps = {count: Config(num_warps=count) for count in (1, 2, 4, 8, 16)}
    plans = {
        (Op.ADD, QKV): Plan(
            ShrinkThenExpand, Config(16, 32, 256, 2, 4, 3, 8, 528), Config(0, 128, registers=64)
        ),
        (Op.LINEAR, QKV): Plan(SplitKLinear, Config(split=2), NONE, Config(256, num_stages=12)),
        (Op.ADD, tall): Plan(FusedShrinkExpand, NONE, NONE),
        (Op.LINEAR, tall): Plan(ShrinkThenExpand, NONE, NONE),
        (Op.ADD, experts): Plan(FusedShrinkExpand, warps[1], warps[2], warps[4]),
        (Op.ADD, experts._replace(is_w2=True)): Plan(FusedShrinkExpand, warps[8], warps[16], Config(split=3)),
        (Op.ADD, Shape(8192, 7, (5,), 512, 4)): Plan(ShrinkThenExpand, NONE, Config(num_stages=2)),
    }
    assert read_table(STORED) == Table("NVIDIA H200", plans, json.loads(STORED.read_text())["notes"])


@pytest.mark.parametrize("path", sorted(lookup.SHIPPED_FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_every_shipped_table_loads(path):
    table = read_table(path)
    assert re.fullmatch(r"sm\d+|gfx\w+", table.gpu)
    assert table.plans


def _with(shape=QKV, **entries):
    return table_text(layer_of(shape, **entries))


MALFORMED = {
    "not valid JSON": _with()[:-5],
    "the top level: Input should be an object": "[]",
    "lora_ops_table: Field required": "{}",
    "lora_ops_table is version 3, and this release reads up to version 2": table_text(
        lora_ops_table=3, new=1
    ),
    "gpu: Input should be a valid string, got 90": table_text(gpu=90),
    "gpu is given twice": '{"gpu": "a", "gpu": "b"}',
    "layers: Input should be a valid list": table_text(layers={}),
    "layers[0].inputs: Field required": table_text({}),
    "layers[0].top_k: Field required": table_text({**layer_of(QKV), "experts": 8}),
    "layers[0].widths: List should have at least 1": _with(QKV._replace(out_features=())),
    "layers[0].widths[1]: Input should be": _with(QKV._replace(out_features=(8, "8"))),
    "layers[0].rank: Input should be": _with(QKV._replace(rank=513)),
    "rows.many: String should match": table_text({**layer_of(QKV), "rows": {"many": {}}}),
    "rows.100 is not a rounded row count: calls of 100 rows look under 128": _with(QKV._replace(rows=100)),
    "layers[1].rows.16 is for the same layer": table_text(*[layer_of(QKV, shrink={})] * 2),
    "16.w2_shrink: Extra inputs": _with(w2_shrink={}),
    "512.linear: Extra inputs": _with(W13, linear={}),
    "16.base: Extra inputs": _with(base={}),
    "shrink.block_m: Extra inputs": _with(shrink={"block_m": 16}),
    "shrink.block_size_m: Input should be one of [16, 32, 64, 128], got 256": _with(
        shrink={"block_size_m": 256}
    ),
    "expand.block_size_k: Input should be": _with(expand={"block_size_k": 24}),
    "expand.split: Input should be": _with(expand={"split": 2}),
    "shrink.split: Input should be": _with(shrink={"split": -1}),
    "shrink.num_warps: Input should be": _with(shrink={"num_warps": True}),
    "expand.num_warps: Input should be": _with(expand={"num_warps": 4.0}),
    "linear.base.block_size_n: Input should be": _with(linear={"base": {"block_size_n": 512}}),
    "linear.base cannot be given together": _with(linear={"base": {}, "chain": {}}),
    "linear.base needs an element_size of 2": _with(QKV._replace(itemsize=4), linear={"base": {}}),
    "w13_chain needs a rank of at most 128": _with(W13._replace(rank=256), w13_chain={}),
}


@pytest.mark.parametrize("complaint", MALFORMED)
def test_an_error_names_the_file_and_the_key(tmp_path, complaint):
    path = tmp_path / "table.json"
    path.write_text(MALFORMED[complaint])
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{re.escape(complaint)}"):
        read_table(path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path, old = tmp_path / file_name("NVIDIA A100-SXM4 80GB"), read_table(STORED)
    write_table(path, old)
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        write_table(path, Table("sm90", {}))
    with pytest.raises(ValueError, match="block_size_m"):
        write_table(path, Table("sm90", {(Op.ADD, QKV): Plan(ShrinkThenExpand, Config(17), NONE)}))
    with pytest.raises(ValueError, match="no entry for"):
        write_table(path, Table("sm90", {(Op.WRITE, QKV): Plan(ShrinkThenExpand, NONE, NONE)}))
    assert read_table(path) == old
    assert [file.name for file in tmp_path.iterdir()] == ["NVIDIA_A100_SXM4_80GB.json"]
