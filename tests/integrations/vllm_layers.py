"""vLLM's own LoRA layers, small and with random adapters, with and without the plugin. It imports vLLM."""

import itertools
import os
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from vllm import __version_tuple__, distributed
from vllm.config import ParallelConfig, VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.config.lora import LoRAConfig
from vllm.forward_context import set_forward_context
from vllm.lora import utils
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoE3DWithLoRA, FusedMoEWithLoRA, LoRAMapping
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.v1.worker.workspace import init_workspace_manager

import lora_ops
from lora_ops.integrations.vllm.layers import takeover
from lora_ops.kernels import device
from lora_ops.ops import back_ends
from tests.integrations.vllm_stand_ins import experts_on_the_cpu
from tests.support.back_ends import patched
from tests.support.interpreter import TARGET, gpu_arithmetic

# The plugin has no code for these releases. They do not adapt MLA in a decode, take no `split_k_reduction`,
# and accept an x that is already in FP8 only with a static scale.
IS_BEFORE_0_35 = __version_tuple__[:2] < (0, 35)
MLA = [] if IS_BEFORE_0_35 else ["mla"]
# The interpreter's bfloat16 products are wrong.
DTYPE = torch.float16
HIDDEN, INNER, VOCABULARY, EXPERTS, CAPACITY = 32, 64, 100, 4, 16
# By slot, each adapter's id and rank. Id 0 is no adapter. The last adapter leaves out every layer here.
IDS, RANKS = [7, None, 3, 5], {0: 16, 2: 8}
# Each request's adapter and number of tokens.
BATCHES = [[(3, 2), (0, 1), (7, 3), (5, 1)], [(7, 1)], [(0, 2)]]

_prefixes = (f"layers.{index}.part" for index in itertools.count())


@contextmanager
def engine(store, rank=0, processes=1):
    """What vLLM's worker sets up before it builds a model."""
    config = VllmConfig(parallel_config=ParallelConfig(tensor_parallel_size=processes))
    with set_current_vllm_config(config), experts_on_the_cpu():
        distributed.init_distributed_environment(processes, rank, f"file://{store}", rank, backend="gloo")
        distributed.initialize_model_parallel(processes)
        init_workspace_manager(torch.device("cpu"))
        try:
            yield
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextmanager
def our_kernels():
    """Under TRITON_INTERPRET=1, our Triton kernels in place of the PyTorch back end."""
    with (
        patched(device, "target_of", return_value=TARGET),
        mock.patch.object(back_ends, "uses_kernels", return_value=True),
        gpu_arithmetic(),
    ):
        yield


class Built(NamedTuple):
    layer: BaseLayerWithLoRA
    call: Callable  # from the numbers of rows and of requests to the output


def lora_config(**settings):
    return LoRAConfig(**dict(max_loras=len(IDS), max_lora_rank=CAPACITY, lora_dtype=DTYPE) | settings)


def normal(*shape):
    return torch.randn(shape).to(DTYPE)


def _factor(*shape):
    return normal(*shape) * shape[-1] ** -0.5


def _filled(base):
    """FP8 weights get scales that differ, and that bring them to the size of the others."""
    for module in base.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dtype == torch.float8_e4m3fn:
                parameter.data.copy_(64 * torch.randn(parameter.shape) * parameter.shape[-1] ** -0.5)
            elif "scale" in name and parameter.dtype == torch.uint8:  # exponents
                parameter.data.random_(121, 124)
            elif name.endswith("qzeros") and "GPTQ" in type(module.quant_method).__name__:
                parameter.data.view(torch.uint8).fill_(0x88)  # what Marlin assumes
            elif not parameter.is_floating_point():  # 4-bit codes or zero points
                parameter.data.view(torch.uint8).random_(256)
            elif "scale" in name:
                parameter.data.uniform_(0.5 / 64, 1.5 / 64)
            else:
                parameter.data.copy_(_factor(*parameter.shape))
    for module in base.modules():
        if hasattr(module, "quant_method"):
            module.quant_method.process_weights_after_loading(module)
    return base


def _base(kind, *sizes, **settings):
    return _filled(kind(*sizes, params_dtype=DTYPE, prefix=next(_prefixes), **settings))


def _loaded(layer, inputs, widths):
    for slot, rank in RANKS.items():
        a, b = [_factor(rank, inputs) for _ in widths], [_factor(width, rank) for width in widths]
        layer.set_lora(slot, *((a, b) if len(widths) > 1 else (a[0], b[0])))
    return layer


def linear_builder(kind, sizes, widths, inputs=HIDDEN, is_mla=False, **settings):
    def build(config, prepare):
        base = _base(kind, inputs, *sizes, **settings)
        base.is_mla_kv_b_proj = is_mla
        layer = utils.from_layer(base, len(IDS), config, [f"part{index}" for index in range(len(widths))])
        prepare(layer)
        return Built(_loaded(layer, inputs, widths), lambda rows, _: layer(normal(rows, inputs))[0])

    return build


def _embedding(config, prepare):
    layer = utils.from_layer(_base(VocabParallelEmbedding, VOCABULARY, HIDDEN), len(IDS), config, [])
    prepare(layer)
    return Built(
        _loaded(layer, VOCABULARY, [HIDDEN]), lambda rows, _: layer(torch.randint(VOCABULARY, (rows,)))
    )


def _logits(config, prepare, head_dtype=None):
    head, processor = _base(ParallelLMHead, VOCABULARY, HIDDEN), LogitsProcessor(VOCABULARY)
    processor.head_dtype, processor.use_all_gather = head_dtype, True
    layer = utils.from_layer_logits_processor(processor, head, len(IDS), config)
    prepare(layer, head)
    return Built(
        _loaded(layer, HIDDEN, [VOCABULARY]), lambda _, requests: layer(head, normal(requests, HIDDEN))
    )


def _classifier(config, prepare, labels=5):
    """One adapter brings a whole head of its own."""
    base = _base(linear.ReplicatedLinear, HIDDEN, labels)
    layer = utils.from_layer_classification(base, len(IDS), config)
    prepare(layer)
    _loaded(layer, HIDDEN, [labels]).set_module_to_save(0, _factor(labels, HIDDEN), normal(labels))

    def call(rows, requests):
        layer.set_output_mapping(tuple(layer.punica_wrapper.sampler_indices.tolist()))
        return layer(normal(requests, HIDDEN))

    return Built(layer, call)


def _top_two(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output.softmax(-1).topk(topk)
    return weights, ids.int()


def build_mla(config, prepare):
    """`kv_b_proj` for four heads, as a decode uses it: on the query, and on the result."""
    layer = linear_builder(linear.ColumnParallelLinear, [96], [96], is_mla=True)(config, prepare).layer
    heads = 4 // layer.tp_size

    def call(rows, _):
        query, value = normal(rows, heads, HIDDEN) / 8, normal(rows, heads, 8) / 8
        for x, y, is_query in (
            (normal(heads, rows, 16), query, True),
            (normal(heads, rows, HIDDEN), value, False),
        ):
            layer.apply_mla_absorbed_kv_b_lora(x, y, qk_nope_head_dim=16, is_query=is_query)
        return torch.cat([query, value], -1).flatten(1)

    return Built(layer, call)


def build_experts(config, prepare, is_3d=False, hidden=HIDDEN, inner=INNER, **settings):
    """`inner` is the size of the adapters, which vLLM may pad."""
    engine_config = get_current_vllm_config()
    engine_config.lora_config = config
    if settings.get("activation", "").endswith("_no_mul"):
        settings["ckpt_names"] = ("up_proj", "down_proj", None)
    base = _base(
        FusedMoEFactory, EXPERTS, 2, hidden, inner, **dict(custom_routing_function=_top_two) | settings
    )
    layer = (FusedMoE3DWithLoRA if is_3d else FusedMoEWithLoRA)(base)
    layer.create_lora_weights(
        len(IDS), config, mock.Mock(architectures=["Qwen3VLMoeForConditionalGeneration"])
    )
    prepare(layer)
    shapes = [(2 * inner, hidden), (hidden, inner)] if is_3d else [(inner, hidden), (hidden, inner)] * 2
    for slot, rank in RANKS.items():
        a = [_factor(layer.local_num_experts, rank, inputs) for _, inputs in shapes[:3]]
        b = [_factor(layer.local_num_experts, width, rank) for width, _ in shapes[:3]]
        layer.set_lora(slot, a, b)

    def call(rows, _):
        with set_forward_context(None, engine_config, num_tokens=rows):
            return layer(hidden_states=normal(rows, hidden), router_logits=torch.randn(rows, EXPERTS))

    return Built(layer, call)


LINEARS = {
    "column": linear_builder(linear.ColumnParallelLinear, [48], [48]),
    "row": linear_builder(linear.RowParallelLinear, [48], [48], input_is_parallel=False),
    "merged": linear_builder(linear.MergedColumnParallelLinear, [[24, 24]], [24, 24]),
    "q/k/v": linear_builder(linear.QKVParallelLinear, [8, 4, 1], [32, 8, 8]),
    "q/k/v as one": linear_builder(linear.QKVParallelLinear, [8, 4, 2], [64]),
    "gathered": linear_builder(linear.ColumnParallelLinear, [48], [48], gather_output=True),
    **dict.fromkeys(MLA, build_mla),
}
KINDS = {
    **LINEARS,
    "replicated": linear_builder(linear.ReplicatedLinear, [40], [40]),
    "four slices": linear_builder(linear.MergedColumnParallelLinear, [[8, 8, 16, 24]], [8, 8, 16, 24]),
    "embedding": _embedding,
    "logits": _logits,
    "float32 logits": partial(_logits, head_dtype=torch.float32),
    "classifier": _classifier,
    "experts": build_experts,
    "fused experts": partial(build_experts, is_3d=True),
}


def select(layer, batch):
    """Starts a step as vLLM's manager does, through the wrapper that vLLM made."""
    tokens = [adapter for adapter, length in batch for _ in range(length)]
    mapping = LoRAMapping(tokens, [adapter for adapter, _ in batch], is_prefill=True)
    layer.managers_wrapper.update_metadata(mapping, IDS, len(IDS) + 1, VOCABULARY)
    return len(tokens), len(batch)


def make(build, config, is_served=True, change=lambda layer: None, wrapper_class=PunicaWrapperGPU, rows=16):
    """A layer with its adapters, and the plugin's decision. `change` gets the layer first."""
    decisions = {}

    def prepare(layer, head=None):
        change(layer)
        layer.managers_wrapper = wrapper_class(rows, 8, "cpu", lora_config=config)
        layer.set_mapping(layer.managers_wrapper)
        if is_served:
            model = SimpleNamespace(get_submodule=lambda _: head)
            settings = dict(lora_config=config, device="cpu", vocab_size=VOCABULARY)
            decisions.update(
                takeover.serve(SimpleNamespace(model=model, modules={"layer": layer}, **settings))
            )

    torch.manual_seed(0)
    return build(config, prepare), decisions.get("layer")


@torch.inference_mode()
def outputs(built, batches=BATCHES):
    """Of one batch after another, on the same inputs each time that it is called."""
    torch.manual_seed(1)
    return torch.cat([built.call(*select(built.layer, batch)) for batch in batches])


def without_adapters(batches=BATCHES):
    return [[(0, length) for _, length in batch] for batch in batches]


def worst_row(actual, expected):
    return ((actual - expected).float().norm(dim=1) / expected.float().norm(dim=1)).max()


def compare(build, way, reason=None, change=lambda layer: None, tolerance=5e-3, on_kernels=False, **settings):
    """Checks the way that a layer goes, and its results against those of a twin on vLLM's own kernels."""
    config = lora_config(**settings)
    built, decision = make(build, config, change=change)
    assert (decision.way, decision.reason) == (way, decision.reason if reason is None else reason), decision
    twin, _ = make(build, config, False, change)
    expected, bare = outputs(twin), outputs(built, without_adapters())
    assert worst_row(outputs(built), expected) < tolerance
    assert worst_row(bare, expected) > 0.4
    assert torch.equal(bare, outputs(twin, without_adapters()))
    if on_kernels:
        with our_kernels():
            assert worst_row(outputs(built), expected) < tolerance
    return built


def compare_shards(rank, store):
    """One of two processes."""
    with engine(store, rank, processes=2):
        for kind, is_sharded in itertools.product([*LINEARS, "experts", "fused experts"], (False, True)):
            way = "add-on" if is_sharded else "moe" if "experts" in kind else "linear"
            assert compare(KINDS[kind], way, fully_sharded_loras=is_sharded).layer.tp_size == 2
        for kind in ("embedding", "logits"):
            compare(KINDS[kind], "add-on")
        # Sharded experts have other collectives on our kernels than on vLLM's, so the workers must agree.
        with mock.patch.object(lora_ops, "expand_", side_effect=MemoryError) if rank else nullcontext():
            compare(build_experts, "engine", fully_sharded_loras=True)
        # Also with a worker that fails before its first check.
        with mock.patch.object(takeover, "Metadata", side_effect=MemoryError) if rank else nullcontext():
            built, decision = make(build_experts, config := lora_config(fully_sharded_loras=True))
        assert decision is None if rank else decision.reason == "another worker cannot serve it"
        assert torch.equal(outputs(built), outputs(make(build_experts, config, is_served=False)[0]))
        # Once they have agreed, a worker can no longer go back alone.
        with mock.patch.object(takeover, "_follow_steps", side_effect=MemoryError):
            with pytest.raises(MemoryError):
                make(build_experts, config)
            assert make(build_experts, lora_config())[1] is None
        get_current_vllm_config().parallel_config.enable_expert_parallel = True
        for setting, way in (("1", "moe"), ("add-on", "add-on")):
            with mock.patch.dict(os.environ, LORA_OPS_VLLM=setting):
                assert compare(build_experts, way).layer.local_num_experts == EXPERTS // 2
