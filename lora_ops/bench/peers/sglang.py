"""SGLang's kernels, of its triton_v2 back end."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from lora_ops.bench.cases import Case
from lora_ops.bench.peers.common import CONFIGS, load, rank_tile
from lora_ops.bench.workload import DenseLayer, ExpertBatch, ExpertBlock, LayerCall, Projection
from lora_ops.measure.timing import Step

_KERNELS = "sglang.kernels.ops.lora.common"
_RUNTIME = "sglang.srt.lora"

Config = dict[str, Any]


def _router() -> Any:
    routing = load(f"{_KERNELS}.routing")
    routing._LARGE_ROUTE_MIN_PAIRS = 513  # its Triton router, in place of the one that needs a C++ compiler
    return routing


def packed(a: Sequence[Tensor], ranks: Sequence[int]) -> Tensor:
    """Returns A in SGLang's dense layout: in a slot of rank r, slice s is rows s * r to (s + 1) * r."""
    stacked = torch.cat(list(a), 1)
    for slot, rank in enumerate(ranks):
        if rank < a[0].shape[1]:
            stacked[slot] = 0
            stacked[slot, : len(a) * rank] = torch.cat([a_slice[slot, :rank] for a_slice in a])
    return stacked


def dense(layers: Sequence[DenseLayer], slots: Tensor, case: Case) -> list[LayerCall]:
    """Binds the layers to SGLang's shipped plans, which overlap the base GEMM on a side stream."""
    _router()
    kind, workspace = load(f"{_RUNTIME}.dense.plan").DenseLoraKind.LINEAR, load(f"{_RUNTIME}.workspace")
    runner = load(f"{_RUNTIME}.dense.runner").DenseLoraRunner(
        workspace.LoraWorkspace(), max_loras=case.num_slots, device=slots.device
    )
    runner.begin_batch(
        token_slots=slots,
        lora_ranks=layers[0].adapters.ranks,
        scalings=layers[0].adapters.scaling,
        num_tokens=case.rows,
        phase=load(f"{_RUNTIME}.utils").Phase("prefill" if case.is_prefill else "decode"),
        graph_mode=True,  # keeps its scratch between calls, which suits eager ones too
        is_prefill_graph=case.is_prefill,
    )

    def bind(layer: DenseLayer) -> LayerCall:
        a, b = packed(layer.adapters.a, case.ranks), torch.cat(list(layer.adapters.b), 1)
        offsets = (0, *itertools.accumulate(layer.out_features))
        plan = runner.plan_for(kind, case.rank, a.shape[2], offsets[-1], num_tokens=case.rows)
        return lambda x: runner.apply(x, lambda: layer.base(x), plan, a=a, b=b, offsets=offsets)

    return [bind(layer) for layer in layers]


def _configs(rank: int) -> dict[str, Config]:
    """Returns the experts' configs that SGLang ships for Hopper, and a few more."""
    shipped = (resources.files("sglang") / "srt/lora/moe/configs/sm90.plans.json").read_text()
    configs = {
        f"{scenario['name']}.{index}": tiles["sites"]
        | {"per_row": scenario["plan"]["down_a_family"] == "per_row"}
        for scenario in json.loads(shipped)["scenarios"]
        if scenario["layout"] == "per_expert"
        for index, tiles in enumerate(scenario["tiles"])
    }
    common = {"GROUP_SIZE_M": 8, "num_warps": 4}
    expand = common | {"BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": rank_tile(rank), "num_stages": 2}
    for height, depth in CONFIGS:
        shrink = common | {"BLOCK_SIZE_N": rank_tile(rank), "BLOCK_SIZE_K": depth, "num_stages": 3}
        configs[f"{height}x{depth}"] = {
            "gate_up_a": shrink | {"BLOCK_SIZE_N": rank_tile(2 * rank)},
            "gate_up_b": expand,
            "down_a": shrink,
            "down_b": expand,
            "per_row": False,
            "routing_block_size": height,
        }
    return configs


def _projection(projection: Projection, unsorted: object) -> Callable[[Config, object], None]:
    """Stacks A and B once, for all configs. Its experts' slots are padded to their capacity."""
    shrinks, expands = load(f"{_KERNELS}.lora_a"), load(f"{_KERNELS}.lora_b")
    adapters, is_w2 = projection.adapters, projection.is_w2
    a, b = ((slices[0] if is_w2 else torch.cat(list(slices), 2)).flatten(0, 1) for slices in adapters[:2])
    x, y = projection.x.flatten(0, -2), projection.y.flatten(0, 1)
    hidden, offsets = x.new_empty(len(y), a.shape[1]), tuple(range(0, b.shape[1] + 1, adapters.b[0].shape[2]))
    shrink, expand = ("down_a", "down_b") if is_w2 else ("gate_up_a", "gate_up_b")
    geometry = functools.cache(lambda block_n: expands.slice_geometry(offsets, block_n, b.device))

    def run(tiles: Config, route: object) -> None:
        if is_w2 and tiles["per_row"]:
            shrinks.per_row_lora_a(x, a, hidden, unsorted, config=tiles[shrink], pair_input=True)
        else:
            shrinks.grouped_lora_a(
                x, a, hidden, route, config=tiles[shrink], pair_input=is_w2, stack=len(adapters.a)
            )
        expands.grouped_lora_b(
            hidden,
            b,
            y,
            route,
            geometry=geometry(tiles[expand]["BLOCK_SIZE_N"]),
            config=tiles[expand],
            add_inplace=True,
            zero_sentinel=False,
        )

    return run


def experts(blocks: Sequence[ExpertBlock], batch: ExpertBatch) -> dict[str, list[Step]]:
    """A step for each block, by config, routing included. It leaves out the router's weights."""
    build_route = functools.partial(
        _router().build_route,
        batch.slots,
        group_ids=batch.topk_ids,
        groups_per_slot=batch.num_experts,
        max_loras=batch.num_slots,
    )
    unsorted = build_route(block_size=1, view="raw")
    bound = [[_projection(projection, unsorted) for projection in block] for block in blocks]

    def steps(tiles: Config) -> list[Step]:
        workspace = load(f"{_RUNTIME}.workspace").LoraWorkspace()
        workspace.begin_forward(graph_mode=True)

        def step(runs: Sequence[Callable[[Config, object], None]]) -> None:
            route = build_route(
                block_size=tiles["routing_block_size"], workspace=workspace, tensor_prefix="moe"
            )
            for run in runs:
                run(tiles, route)

        return [functools.partial(step, runs) for runs in bound]

    return {name: steps(tiles) for name, tiles in _configs(blocks[0][0].adapters.a[0].shape[2]).items()}
