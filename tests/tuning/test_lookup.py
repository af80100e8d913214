import json

import pytest

from lora_ops.core.configs import Config
from lora_ops.core.shapes import Call, Op
from lora_ops.kernels.gemm.splitk import SplitKLinear
from lora_ops.kernels.lora.fused_shrink_expand import FusedShrinkExpand
from lora_ops.kernels.lora.shrink_then_expand import ShrinkThenExpand
from lora_ops.kernels.strategy import Plan
from lora_ops.tuning import lookup
from lora_ops.tuning.folders import Source
from lora_ops.tuning.table_file import Table, write_table
from tests.tuning.tables import (
    H200,
    QKV,
    W2,
    W13,
    choose,
    expand_alone,
    layer_of,
    nested,
    put,
    put_vllm,
    ruled,
    shrink_alone,
    table_text,
)


def marked(number):
    """No rule gives such a group size, so it shows which entry was taken."""
    return {"group_size_m": number}


def marks(choice):
    return choice.plan.shrink.group_size_m, choice.plan.expand.group_size_m


@pytest.mark.parametrize("op", Op)
def test_without_tables_the_heuristics_choose(folder, op):
    choice = choose(op, QKV)
    assert choice.plan == ruled(op, QKV)
    assert set(choice.sources.values()) == {Source("rules")}


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 1024},
        {"in_features": 1024},
        {"out_features": (768, 384)},
        {"rank": 32},
        {"itemsize": 4},
        {"top_k": 4},
        {"experts": 64},
        {"is_w2": True},
    ],
    ids=str,
)
def test_of_two_entries_the_right_one_is_picked_and_reported(folder, change):
    other = W13._replace(**change)
    name = "w2_shrink" if other.is_w2 else "w13_shrink"
    path = put(folder, layer_of(W13, w13_shrink=marked(11)), layer_of(other, **{name: marked(12)}))
    first, second = choose(Op.ADD, W13), choose(Op.ADD, other)
    assert (marks(first)[0], marks(second)[0]) == (11, 12)
    assert first.sources["shrink"] == Source("folder", path, "layers[0].rows.512.w13_shrink")
    assert second.sources["shrink"] == Source("folder", path, f"layers[1].rows.{other.rows}.{name}")


@pytest.mark.parametrize(("rows", "is_found"), [(32, False), (33, True), (64, True), (65, False)])
def test_rows_are_rounded_up(folder, rows, is_found):
    put(folder, layer_of(QKV._replace(rows=64), shrink=marked(11)))
    assert (marks(choose(Op.ADD, QKV._replace(rows=rows)))[0] == 11) == is_found


def test_order_of_tables(folder, shipped):
    paths = [
        put(folder, layer_of(QKV, shrink=marked(11)), name="z.json"),
        put(folder, layer_of(QKV, shrink=marked(12)), gpu="sm90", name="a.json"),
        put_vllm(folder, "SHRINK", nested([1, 3, 1, 1, 1], marked(13))),
        put(shipped, layer_of(QKV, shrink=marked(14), expand=marked(15)), gpu="sm90"),
    ]
    for mark, path in enumerate(paths, 11):
        choice = choose(Op.ADD, QKV)
        assert marks(choice) == (mark, 15)
        assert choice.sources["shrink"][:2] == ("shipped" if mark == 14 else "folder", path)
        path.unlink()
        lookup.reset()
    assert choose(Op.ADD, QKV).plan == ruled(Op.ADD, QKV)


def test_a_whole_entry_is_taken_as_it_is(folder):
    shrink, expand = Config(32, 16, 64, 2, 8, 5, 3, 7), Config(64, 32, 16, 3, 2, 2, 1, 9, 96)
    plans = {
        (Op.ADD, W2): Plan(FusedShrinkExpand, shrink, expand, Config(32, 64, 32, 1, 2, 2, 2, 11)),
        (Op.ADD, W13): Plan(ShrinkThenExpand, shrink, expand),
        (Op.LINEAR, QKV): Plan(SplitKLinear, shrink, expand, Config(32, 256, 32, 1, 8, 2, 5)),
    }
    write_table(folder / "all.json", Table("sm90", plans))
    assert {key: choose(*key).plan for key in plans} == plans
    assert choose(Op.WRITE, W2).plan == plans[Op.ADD, W2]


def test_the_heuristics_fill_in_around_a_few_fields(folder):
    put(folder, layer_of(QKV, shrink={"block_size_m": 128, "block_size_k": 512}))
    given = Plan(ShrinkThenExpand, Config(128, 0, 512))
    assert choose(Op.ADD, QKV).plan == ShrinkThenExpand.completed(given, QKV, H200)


@pytest.mark.parametrize(("op", "strategy"), [(Op.ADD, "chain"), (Op.LINEAR, "base")])
def test_a_launch_that_the_heuristics_lack_gets_whole_tiles(folder, op, strategy):
    shape = QKV._replace(rows=4096)
    put(folder, layer_of(shape, chain={}, linear={"base": {}}))
    choice = choose(op, shape)
    assert strategy in choice.sources
    assert all(all(tiles[:7]) for tiles in choice.plan[1:])


def test_scalars_go_over_the_plain_entry(folder):
    expand = {**marked(12), "num_warps": 2, "registers": 64}
    path = put(folder, layer_of(QKV, shrink=marked(11), expand=expand, chain={}, linear={"base": {}}))
    choice = choose(Op.LINEAR, QKV, expand=Config(num_warps=8))
    assert choice.plan.strategy is ShrinkThenExpand
    assert marks(choice) == (11, 12)
    assert (choice.plan.expand.num_warps, choice.plan.expand.registers) == (8, 0)
    assert [source[:2] for source in choice.sources.values()] == [("folder", path), ("scalars", path)]


def test_shrink_and_expand_alone_use_their_layer(folder):
    one_slice = W13._replace(out_features=(1536,))
    put(
        folder,
        layer_of(QKV._replace(out_features=(8, 8, 8)), expand=marked(10)),
        layer_of(QKV, shrink=marked(11), expand=marked(12), linear={"shrink": marked(19)}),
        layer_of(W2, w2_shrink=marked(13), w2_expand=marked(14), w2_chain={}),
        layer_of(one_slice, w13_shrink=marked(15), w13_expand=marked(16)),
    )
    for shape, mark in ((QKV, 11), (W2, 13), (one_slice, 15)):
        assert marks(choose(Op.SHRINK, shrink_alone(shape)))[0] == mark
        for op in (Op.EXPAND, Op.EXPAND_WRITE):
            assert marks(choose(op, expand_alone(shape)))[1] == mark + 1


def test_only_an_entry_for_linear_turns_off_the_base_gemm(folder):
    shapes = [QKV._replace(rows=rows) for rows in (16, 32, 4096)]
    put(
        folder,
        layer_of(shapes[0], shrink=marked(11)),
        layer_of(shapes[1], shrink=marked(12), linear={}),
        layer_of(shapes[2], shrink=marked(13)),
    )
    kept, turned_off, tall = (choose(Op.LINEAR, shape) for shape in shapes)
    assert kept.plan == ruled(Op.LINEAR, QKV)
    assert kept.plan.strategy is SplitKLinear
    assert (turned_off.plan.strategy, marks(turned_off)[0]) == (ShrinkThenExpand, 12)
    assert (tall.plan.strategy, marks(tall)[0]) == (ShrinkThenExpand, 13)


def test_a_shipped_base_gemm_stays_and_needs_tma(folder, shipped):
    put(folder, layer_of(QKV, shrink=marked(11)))
    put(shipped, layer_of(QKV, linear={"shrink": marked(12), "base": {}}), gpu="sm90")
    with_tma, without = choose(Op.LINEAR, QKV), choose(Op.LINEAR, QKV, H200._replace(has_tma=False))
    assert (with_tma.plan.strategy, marks(with_tma)[0]) == (SplitKLinear, 12)
    assert (without.plan.strategy, marks(without)[0]) == (ShrinkThenExpand, 11)


@pytest.mark.parametrize("has_table", [False, True])
def test_a_large_layer_leaves_our_base_gemm_when_many_of_its_rows_are_absent(folder, has_table):
    wide = QKV._replace(rows=256, out_features=(14336, 14336))
    if has_table:
        put(folder, layer_of(wide, shrink=marked(11), linear={"base": {}}))
    for rows in (161, 192, 200):
        assert choose(Op.LINEAR, wide._replace(rows=rows)) == choose(Op.ADD, wide)
    for shape in (
        *(wide._replace(rows=rows) for rows in (33, 65, 128, 129, 160, 250, 256)),
        QKV._replace(rows=129),
    ):
        assert choose(Op.LINEAR, shape).plan.strategy is SplitKLinear


@pytest.mark.parametrize(
    ("in_features", "width", "first", "last"), [(14336, 4096, 193, 214), (4096, 28672, 161, 235)]
)
def test_pytorchs_product_serves_the_rows_that_the_docs_give(folder, in_features, width, first, last):
    layer = QKV._replace(in_features=in_features, out_features=(width,))
    strategies = {rows: choose(Op.LINEAR, layer._replace(rows=rows)).plan.strategy for rows in range(1, 257)}
    assert [rows for rows in strategies if strategies[rows] is not SplitKLinear] == list(
        range(first, last + 1)
    )


@pytest.mark.parametrize(("rows", "entry"), [(200, {}), (300, {"base": {}})])
def test_other_entries_for_linear_hold_however_many_rows_are_absent(folder, rows, entry):
    wide = QKV._replace(rows=rows, out_features=(14336, 14336))
    put(folder, layer_of(wide.rounded(), linear={"expand": marked(11), **entry}))
    assert marks(choose(Op.LINEAR, wide))[1] == 11


@pytest.mark.parametrize(("rows", "height"), [(129, 160), (160, 160), (161, 192), (192, 192)])
def test_a_batch_just_past_128_rows_gets_one_tile_with_a_tail(folder, rows, height):
    put(folder, layer_of(QKV._replace(rows=256), linear={"base": {"block_size_m": 64}}))
    assert choose(Op.LINEAR, QKV._replace(rows=rows)).plan.main.block_size_m == height


@pytest.mark.parametrize(
    ("width", "height", "first", "last"), [(6144, 160, 257, 320), (4096, 192, 321, 384), (28672, 0, 1, 0)]
)
def test_two_tiles_with_tails_serve_where_they_fill_the_gpu(folder, width, height, first, last):
    layer = QKV._replace(out_features=(width,))
    plans = {rows: choose(Op.LINEAR, layer._replace(rows=rows)).plan for rows in range(257, 513)}
    heights = {rows: plan.main.block_size_m for rows, plan in plans.items() if plan.strategy is SplitKLinear}
    assert heights == dict.fromkeys(range(first, last + 1), height)


def test_a_misfit_among_the_tiles_that_stand_in_for_our_base_gemm_is_refused(folder):
    wide = QKV._replace(rows=256, out_features=(14336, 14336))
    put(folder, layer_of(wide, shrink=marked(11), linear={"base": {"split": 3}}))
    partial = wide._replace(rows=200)
    assert lookup.refuse(choose(Op.LINEAR, partial).plan, lookup.Query(Call(Op.LINEAR, partial, 8), H200))
    assert choose(Op.LINEAR, partial).plan == ruled(Op.ADD, wide)
    assert choose(Op.LINEAR, wide).plan.main.split == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_byte_order_marks_and_crlf_change_nothing(folder, encoding):
    texts = {
        "mine.json": table_text(layer_of(QKV, shrink=marked(11))),
        "NVIDIA_H200_EXPAND_TRUE.json": json.dumps(nested([1, 3, 1, 1, 1], marked(12)), indent=1),
    }
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    for name, text in texts.items():
        (folder / name).write_bytes((mark + text.replace("\n", "\r\n")).encode(encoding))
    assert marks(choose(Op.ADD, QKV)) == (11, 12)


def test_other_files_are_ignored(folder):
    layer = layer_of(QKV, shrink=marked(11))
    files = {
        "NVIDIA_H200_NVL.json": table_text(layer, gpu="NVIDIA H200 NVL"),
        "newer.json": table_text(gpu="sm100", lora_ops_table=2),
        "cut_short.json": table_text(layer, gpu="sm80")[:-9],
        "NVIDIA_H200_NVL_SHRINK.json": "{",
        "E=128,N=768,device_name=NVIDIA_H200.json": '{"1": {"BLOCK_SIZE_M": 16}}',
        "results.json": '{"gpu": "NVIDIA H200"}',
        "mine.json.bak": table_text(layer),
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "binary.json").write_bytes(bytes(range(256)))
    (folder / "folder.json").mkdir()
    assert choose(Op.ADD, QKV).plan == ruled(Op.ADD, QKV)


@pytest.mark.parametrize(
    ("name", "text"),
    [("mine.json", table_text()[:-2]), ("mine.json", '{"lora_ops_table": 1}'), ("NVIDIA_H200.json", "")],
)
def test_a_broken_table_is_an_error_at_every_call(folder, name, text):
    (folder / name).write_text(text)
    for _ in range(2):
        with pytest.raises(ValueError, match=name):
            choose(Op.ADD, QKV)


def test_a_missing_folder_is_an_error(folder):
    folder.rmdir()
    with pytest.raises(ValueError, match=f"LORA_OPS_TUNED_CONFIG_FOLDER.*{folder.name}"):
        choose(Op.ADD, QKV)
