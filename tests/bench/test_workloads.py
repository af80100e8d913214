from argparse import Namespace

import pytest
import torch

from lora_ops import reference
from lora_ops.bench import cases, dense, experts, workload
from lora_ops.bench.cases import Case
from lora_ops.bench.peers import sglang, vllm
from lora_ops.bench.workload import scaled_down
from lora_ops.measure.accuracy import row_error

LIKE = torch.empty(0)
SHAPE = workload.ExpertShape(hidden=32, inner=16, experts=4, top_k=2)


@pytest.mark.parametrize("sweep", cases.SWEEPS)
def test_a_batch_is_what_its_case_says(sweep):
    for *_, case in cases.points([sweep], [1, 3, 4, *cases.SWEEPS[sweep].rows], on_gpu=True):
        slots = case.slots(LIKE.device)
        assert (len(slots), (slots < 0).sum()) == (case.rows, case.bare_rows)
        assert slots[slots >= 0].unique().tolist() == list(range(case.adapters))
        assert set(slots[workload.sampled_rows(slots, 4)].tolist()) == set(slots.tolist())
        assert max(case.ranks) == case.rank


def test_the_mixes_differ():
    uniform, skewed, runs = (Case(2048, mix).slots(LIKE.device) for mix in ("uniform", "skewed", "runs"))
    assert uniform.bincount().tolist() == runs.unique_consecutive(return_counts=True)[1].tolist() == [256] * 8
    assert len(uniform.unique_consecutive()) > 1000
    assert skewed.bincount()[0] > 5 * skewed.bincount()[7]


def test_a_mixed_batch_has_every_adapter_among_its_decodes_and_then_two_prompts():
    slots = Case(1024, adapters=32, decodes=128).slots(LIKE.device)
    assert slots[:128].bincount().tolist() == [4] * 32
    assert len(slots[:128].unique_consecutive()) > 100
    assert slots[128:].unique_consecutive(return_counts=True)[1].tolist() == [384, 512]


@pytest.mark.parametrize("model", workload.BLOCK_SHAPES)
def test_each_layer_of_a_block_can_feed_the_next_in_whole_blocks_of_scales(model):
    for block in (workload.BLOCK_SHAPES[model], scaled_down(workload.BLOCK_SHAPES[model])):
        for (_, slices), (in_features, _) in zip(block, block[1:] + block[:1], strict=True):
            assert sum(slices) >= in_features
            assert sum(slices) % 128 == in_features % 128 == 0


def test_the_rooflines_do_one_adapters_work():
    slots = torch.zeros(5, dtype=torch.int32)
    layers, x = dense.Blocks(LIKE).random_layers([8, 8], 8), torch.randn(5, 32)
    expected = reference.linear(x, layers[0].weight, layers[0].adapters, slots)
    row_error(dense.single_adapter(layers, slots)[0](x), expected)
    for projection in workload.random_expert_block(
        SHAPE, 5, *workload.random_expert_adapters(SHAPE, [8], 8, LIKE)
    ):
        experts.single_adapter(projection)()
        row_error(
            projection.y,
            reference.delta(projection.x, projection.adapters, slots, slots[:, None].expand(5, 2)),
        )


def test_the_floors_count_what_the_batch_uses():
    def floor_bytes(suite, case):
        return suite(LIKE, Namespace(sweep=None, rows=None, block=None, mode=["eager"]), {}).implementations(
            case
        )[2]

    case = Case(2, adapters=2, mixed_ranks=True)
    assert floor_bytes(dense.Dense, case) == 4 * (16 + 8) * (3 * 32 + 64 + 32 + 32)
    weights, row = (16 + 8) * 2 * 3 * (32 + 16), 32 + 2 * 16 + 2 * 2 * (32 + 32)
    assert floor_bytes(experts.Experts, case._replace(rows=3, bare_rows=1)) == 4 * (weights + 2 * row)


def test_mixed_ranks_are_padded_for_vllm_and_packed_for_sglang():
    a, b, *_ = workload.random_adapters(8, (4, 4), [4, 2], 4, LIKE)
    assert not a[1][1, 2:].any()
    assert not b[1][1, :, 2:].any()
    assert torch.equal(sglang.packed(a, [4, 2])[1, :4], torch.cat([a[0][1, :2], a[1][1, :2]]))


def test_vllms_tables_hold_every_adapted_pair_once_under_its_expert():
    case = Case(50, "skewed", bare_rows=7)
    batch = workload.random_expert_batch(SHAPE, case.slots(LIKE.device), case.num_slots)
    for slot, (pairs, tile_experts, length) in enumerate(zip(*vllm.aligned_tables(batch, 4), strict=True)):
        places = (pairs[:length] < 100).nonzero().flatten()
        wanted = (batch.slots == slot).repeat_interleave(2).nonzero().flatten()
        assert sorted(pairs[places].tolist()) == wanted.tolist()
        assert torch.equal(batch.topk_ids.flatten()[pairs[places]], tile_experts[places // 4])
