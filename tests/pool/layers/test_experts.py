"""Adapters on routers and experts, in each layout that PEFT has saved."""

import copy
import json
import shutil
from types import MethodType

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module

import lora_ops
from lora_ops.pool.layers.kinds import layer_at
from tests.pool.models import (
    CONFIG,
    WEIGHTS,
    assert_mix_matches_peft,
    edit_config,
    logits,
    pooled,
    read_tensors,
    save_adapter,
    save_adapters,
    tiny,
    tokens,
    write_tensors,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

EXPERTS = 4
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
LAYERS = [f"base_model.model.model.layers.{layer}" for layer in range(2)]
OLD_NAMES = {
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
}


def on(*parameters, **fields):
    return {"target_modules": [], "target_parameters": list(parameters), **fields}


@pytest.mark.parametrize(
    ("family", "router"), [("qwen3_moe", "gate"), ("mixtral", "gate"), ("gpt_oss", "router")]
)
def test_matches_peft(tmp_path, family, router):
    base = tiny(family)
    folders = save_adapters(
        base,
        tmp_path,
        on(DOWN, GATE_UP, target_modules=["q_proj"]),
        on(GATE_UP, r=3, use_rslora=True),
        on(DOWN, f"mlp.{router}.weight"),
        on(f"layers.0.{GATE_UP}", f"layers.1.{DOWN}"),
        on(GATE_UP, DOWN, rank_pattern={"gate_up_proj": 16, f"1.{DOWN}": 1}, alpha_pattern={"down_proj": 3}),
        dict(target_modules="all-linear", r=8),
        dict(use_dora=True),
    )
    assert_mix_matches_peft(base, folders)


@pytest.mark.parametrize(
    ("family", "fields", "activation"),
    [
        ("qwen3_moe", {}, "silu"),
        ("qwen3_moe", {"hidden_act": "gelu"}, "gelu"),
        ("qwen3_moe", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("qwen3_moe", {"hidden_act": "gelu_new"}, "gelu_tanh"),
        ("qwen3_moe", {"hidden_act": "gelu_10"}, None),
        ("qwen3_moe", {"hidden_act": "quick_gelu"}, None),
        ("qwen3_moe", {"hidden_act": "prelu"}, None),
        ("gpt_oss", {}, "swiglu_oai"),
    ],
)
def test_the_activation_is_known_by_its_values(family, fields, activation):
    assert layer_at(tiny(family, **fields), "model.layers.0.mlp.experts", 4).activation == activation


def experts_of(kind):
    """transformers' own modules, in float32 but for FP8 weights."""
    from transformers.integrations.finegrained_fp8 import FP8Experts
    from transformers.integrations.moe import use_experts_implementation
    from transformers.models.nemotron_h import NemotronHConfig, modeling_nemotron_h

    if kind == "ungated":
        config = NemotronHConfig(hidden_size=32, moe_intermediate_size=24, n_routed_experts=EXPERTS)
        module = modeling_nemotron_h.NemotronHExperts(config)
    elif kind == "own_limit":
        module = tiny("gpt_oss").model.layers[0].mlp.experts
        module.limit = 0.5
    else:
        config = tiny("qwen3_moe").config
        has_gate, limit = "ungated" not in kind, 0.5 if "limit" in kind else None
        config.update({"hidden_size": 144, "moe_intermediate_size": 128, "swiglu_limit": limit})
        config.hidden_act = "silu" if has_gate else "relu2"
        # The decorator changes the class that it is given.
        twin = type("FP8Experts", (FP8Experts,), {"__module__": FP8Experts.__module__})
        build = use_experts_implementation(twin, has_gate=has_gate)
        module = build(config, None if "tensor" in kind else (128, 128), has_gate=has_gate)
    module.config._experts_implementation = "eager"
    for name, parameter in module.named_parameters():
        parameter.data.copy_(
            torch.randn(parameter.shape).abs() if "scale" in name else torch.randn(parameter.shape) / 6
        )
    return module


def merged(module, pool):
    """A twin of the experts whose plain weights hold the adapter's delta, with its history."""
    twin, named = copy.deepcopy(module), dict(pool.named_parameters("a"))
    for name in ("gate_up_proj", "up_proj", "down_proj"):
        if (weight := getattr(twin, name, None)) is not None:
            if weight.dtype == torch.float8_e4m3fn:
                scale, sizes = getattr(twin, f"{name}_scale_inv").detach(), weight.shape[1:]
                sides = twin.block_size or (sizes[0] // scale.shape[1], sizes[1])
                scale = scale.repeat_interleave(sides[0], 1).repeat_interleave(sides[1], 2)
                weight = weight.detach().float() * scale[:, : sizes[0], : sizes[1]]
            a, b = (
                next(t for key, t in named.items() if f".{name}" in key and part in key)
                for part in ("lora_A", "lora_B")
            )
            del twin._parameters[name]
            setattr(twin, name, weight + 2 * ((b @ a).mT if twin.is_transposed else b @ a))
    return twin


@pytest.mark.parametrize(
    ("kind", "activation"),
    [
        ("ungated", "relu2"),
        ("own_limit", None),
        ("fp8", "silu"),
        ("fp8_tensor", "silu"),
        ("fp8_limit", None),
        ("fp8_ungated", "relu2"),
    ],
)
def test_other_experts_match_their_own_forward_with_gradients(kind, activation):
    module = experts_of(kind)
    model = torch.nn.ModuleDict({"experts": copy.deepcopy(module)})
    assert layer_at(model, "experts", 4).activation == activation
    pool = lora_ops.attach(model, 1, 4)
    pool.create("a", rank=4, alpha=8)
    parameters = [parameter for _, parameter in pool.named_parameters("a")]
    for parameter in parameters:
        parameter.data.normal_(std=0.1)
    twin, ids = merged(module, pool), torch.rand(5, EXPERTS).topk(2).indices
    x = torch.randn(5, layer_at(torch.nn.ModuleDict({"e": module}), "e", 4).weights["down_proj"].out_features)
    weights = torch.rand(5, 2).requires_grad_()
    base = [] if "fp8" in kind else [(model.experts.down_proj, twin.down_proj)]
    expected = twin(x.requires_grad_(), ids, weights)
    wanted = torch.autograd.grad(
        expected.square().sum(), [x, weights, *parameters, *(tensor for _, tensor in base)]
    )
    with pool.use("a"):
        y = model.experts(x, ids, weights)
        y.square().sum().backward()
        with torch.no_grad():
            torch.testing.assert_close(model.experts(x, ids, weights), expected, rtol=1e-4, atol=1e-3)
    for found, tensor in zip([x, weights, *parameters, *(tensor for tensor, _ in base)], wanted, strict=True):
        assert (found.grad - tensor).norm() < 1e-4 * tensor.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype"), [("ungated", torch.float16), ("own_limit", torch.float32), ("fp8", torch.bfloat16)]
)
def test_experts_never_wait_for_the_gpu(kind, dtype):
    """A capture fails at any wait."""
    model = torch.nn.ModuleDict({"experts": experts_of(kind).cuda(), "head": torch.nn.Linear(1, 1).cuda()})
    (model.head if kind == "fp8" else model).to(dtype)
    pool = lora_ops.attach(model, 1, 4, targets=["experts"])
    pool.create("a", rank=4, alpha=8)
    for _, parameter in pool.named_parameters("a"):
        parameter.data.normal_(std=0.1)
    hidden = model.experts.down_proj.shape[2 if model.experts.is_transposed else 1]
    x, (weights, ids) = torch.randn(5, hidden).to("cuda", dtype), torch.rand(5, EXPERTS).cuda().topk(2)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), pool.use("a"):
        expected = model.experts(x, ids, weights)
        with torch.cuda.graph(graph):
            y = model.experts(x, ids, weights)
        graph.replay()
    assert y.any()
    assert torch.equal(y, expected)


def test_fp8_experts_refuse_static_activations_and_a_merge():
    model = torch.nn.ModuleDict({"experts": experts_of("fp8")})
    model.experts.activation_scheme = "static"
    with pytest.raises(ValueError, match="FP8 experts need dynamic activations"):
        lora_ops.attach(model, 1, 4, targets=["experts"])
    model.experts.activation_scheme = "dynamic"
    pool = lora_ops.attach(model, 1, 4)
    pool.create("a", rank=4)
    with pytest.raises(ValueError, match="experts is quantised"):
        pool.merge("a")


def test_fp8_experts_refuse_a_tensor_subclass():
    """As tensor parallelism leaves their weights."""
    model = torch.nn.ModuleDict({"experts": experts_of("fp8")})
    weight = model.experts.down_proj.detach().as_subclass(type("Sharded", (torch.Tensor,), {}))
    model.experts.down_proj = torch.nn.Parameter(weight)
    with pytest.raises(ValueError, match="its weight is a Sharded"):
        lora_ops.attach(model, 1, 4, targets=["experts"])


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("change", ["wrapped", "subclass", "parent"])
def test_a_forward_that_is_not_transformers_is_refused(change, is_hooked):
    model = tiny("qwen3_moe")
    block = model.model.layers[0].mlp
    experts, original = block.experts, block.experts.forward
    if change == "wrapped":
        experts.forward = lambda *inputs: 2 * original(*inputs)
    elif change == "subclass":
        experts.__class__ = type(
            "Own", (type(experts),), {"forward": lambda _, *inputs: 2 * original(*inputs)}
        )
    else:
        block.forward = MethodType(
            lambda self, x: x @ self.experts.down_proj[0] @ self.experts.down_proj[1].T, block
        )
    for module in (block, experts) if is_hooked else ():
        add_hook_to_module(module, ModelHook())
    cause = "was replaced, and may not call its experts" if change == "parent" else "a forward of its own"
    with pytest.raises(ValueError, match=f"layers.0.mlp.experts: .*{cause}"):
        lora_ops.attach(model, 1, 4, targets=["experts"])


def test_a_parent_whose_forward_is_replaced_after_attach_is_refused(tmp_path):
    base = tiny("qwen3_moe")
    model, _ = pooled(base, [save_adapter(base, tmp_path, **on(DOWN))])
    block = model.model.layers[0].mlp
    block.forward = MethodType(
        lambda self, x: x @ self.experts.down_proj[0] @ self.experts.down_proj[1].T, block
    )
    model(tokens(1))
    with pytest.raises(ValueError, match="may not call its experts"):
        model(tokens(1), adapter_names=[str(tmp_path)])


def test_experts_that_accelerate_has_hooked(tmp_path):
    base = tiny("qwen3_moe")
    folder = save_adapter(base, tmp_path, **on(GATE_UP, DOWN))
    for module in base.model.layers[0].mlp.modules():
        add_hook_to_module(module, ModelHook())
    assert_mix_matches_peft(base, [folder])


def test_square_experts_are_told_apart_by_the_config(tmp_path):
    base = tiny("gpt_oss", intermediate_size=32)
    assert_mix_matches_peft(base, save_adapters(base, tmp_path, on(GATE_UP, DOWN), on(DOWN), on(GATE_UP)))


def test_routers_with_patterns_and_replaced_routers(tmp_path):
    base = tiny("gpt_oss")
    folders = save_adapters(
        base,
        tmp_path,
        on("mlp.router.weight", rank_pattern={"0.mlp.router.weight": 2}, alpha_pattern={"weight": 20}),
        dict(modules_to_save=["router"]),
        dict(bias="all"),
    )
    assert_mix_matches_peft(base, folders)


def per_expert(base, family, folder, parts, router=False, **fields):
    """An adapter as PEFT saved it when each expert was three linear layers. `parts` indexes those."""
    block, *names = OLD_NAMES[family]
    _, hidden, inner = base.model.layers[0].mlp.experts.down_proj.shape
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    layers = {f"experts.{e}.{names[part]}": shapes[part] for e in range(EXPERTS) for part in parts}
    layers.update({"gate": (EXPERTS, hidden)} if router else {})
    tensors = {}
    for start in LAYERS:
        for path, (outputs, inputs) in layers.items():
            tensors[f"{start}.{block}.{path}.lora_A.weight"] = torch.randn(8, inputs) * inputs**-0.5
            tensors[f"{start}.{block}.{path}.lora_B.weight"] = torch.randn(outputs, 8) * 0.1
    folder.mkdir()
    write_tensors(folder, tensors)
    targets = sorted({path.rpartition(".")[2] for path in layers})
    config = dict(peft_type="LORA", r=8, lora_alpha=12, target_modules=targets, **fields)
    (folder / CONFIG).write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", OLD_NAMES)
def test_a_key_per_expert(tmp_path, family):
    base = tiny(family)
    folders = [
        per_expert(base, family, tmp_path / "all", [0, 1, 2], router=True),
        per_expert(base, family, tmp_path / "down", [2]),
        save_adapter(base, tmp_path / "fused", **on(GATE_UP, DOWN)),
    ]
    assert_mix_matches_peft(base, folders)


def test_a_key_per_expert_for_some_experts_only(tmp_path):
    """PEFT converts only complete files, so it runs a twin with zeros for the rest."""
    base = tiny("qwen3_moe")
    twin = per_expert(base, "qwen3_moe", tmp_path / "twin", [0, 1, 2])
    folder, tensors = shutil.copytree(twin, tmp_path / "some"), read_tensors(twin)
    kept = {key: t for key, t in tensors.items() if "gate_proj" not in key and "experts.2" not in key}
    write_tensors(folder, kept)
    edit_config(folder, alpha_pattern={"experts.1.up_proj": 36})
    tripled = {key: 3 * t for key, t in kept.items() if "experts.1.up_proj.lora_B" in key}
    write_tensors(twin, {key: 0 * t for key, t in tensors.items()} | kept | tripled)
    assert_mix_matches_peft(base, [folder], references=[twin])


def swapped(folder, copy):
    """The same deltas with inputs and outputs exchanged, as PEFT 0.18 saved them."""
    tensors, old = read_tensors(folder), {}
    for key_a in (key for key in tensors if "lora_A" in key):
        key_b = key_a.replace("lora_A", "lora_B")
        a, b = tensors[key_a].unflatten(0, (EXPERTS, -1)), tensors[key_b].unflatten(1, (-1, EXPERTS))
        old[key_a], old[key_b] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    write_tensors(shutil.copytree(folder, copy), old)
    edit_config(copy, peft_version="0.18.1")
    return copy


@pytest.mark.parametrize("inner", [24, 16, 32], ids=["oblong", "square gate_up", "square down"])
def test_the_swapped_shapes_of_an_older_peft(tmp_path, inner):
    base = tiny("qwen3_moe", moe_intermediate_size=inner)
    new = save_adapters(base, tmp_path, on(GATE_UP, DOWN), on(DOWN if inner == 32 else GATE_UP))
    old = [swapped(folder, tmp_path / f"old{folder.name}") for folder in new]
    assert_mix_matches_peft(base, [*old, new[0]], references=[*new, new[0]])


def test_an_older_peft_did_not_swap_gpt_oss(tmp_path):
    base = tiny("gpt_oss", intermediate_size=32)
    edit_config(save_adapter(base, tmp_path, **on(GATE_UP, DOWN)), peft_version="0.18.1")
    assert_mix_matches_peft(base, [tmp_path])


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    base = tiny("qwen3_moe")
    folder = save_adapter(base, tmp_path_factory.mktemp("serving"), **on(GATE_UP, DOWN))
    return base, folder, *pooled(base, [folder])


@pytest.fixture
def assert_refused(serving):
    _, name, model, pool = serving

    def check(folder, message):
        with pool.use(str(name)):
            before = logits(model, tokens(1))
        with pytest.raises(ValueError, match=f"{WEIGHTS}: .*{message}"):
            pool.load(str(name), folder)
        with pool.use(str(name)):
            assert torch.equal(logits(model, tokens(1)), before)

    return check


@pytest.mark.parametrize(
    ("model", "adapter", "message"),
    [
        ({}, on(DOWN, r=9), "rank 9.*max_rank"),
        ({}, on(GATE_UP, r=17), "rank 17.*max_rank"),
        (dict(num_experts=8), on(GATE_UP, DOWN), "experts.*got"),
        (dict(moe_intermediate_size=40), on(DOWN), "experts.*got"),
    ],
)
def test_adapters_that_do_not_fit(assert_refused, tmp_path, model, adapter, message):
    assert_refused(save_adapter(tiny("qwen3_moe", **model), tmp_path, **adapter), message)


def test_replaced_experts_are_refused(assert_refused, tmp_path):
    save_adapter(tiny("qwen3_moe"), tmp_path, modules_to_save=["experts"])
    assert_refused(tmp_path, "experts cannot be replaced")


@pytest.mark.parametrize(
    ("old", "key", "tensor", "cause"),
    [
        (False, "base_layer.lora_B.weight", None, "missing"),
        (False, "lora_A.weight", torch.full((16, 24), torch.nan), "not finite"),
        (False, "lora_magnitude_vector", torch.ones(32), "is not supported"),
        (True, "3.up_proj.lora_A.weight", None, "missing"),
        (True, "3.up_proj.lora_B.weight", torch.full((24, 8), torch.inf), "not finite"),
        (True, "3.up_proj.lora_B.bias", torch.ones(24), "is not supported"),
        (True, "4.up_proj.lora_A.weight", torch.ones(8, 32), "matches nothing"),
        (True, "3.w3.lora_A.weight", torch.ones(8, 32), "matches nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tensors(serving, assert_refused, tmp_path, old, key, tensor, cause):
    base, fused, *_ = serving
    folder = tmp_path / "edited"
    per_expert(base, "qwen3_moe", folder, [0, 1, 2]) if old else shutil.copytree(fused, folder)
    write_tensors(folder, {**read_tensors(folder), f"{LAYERS[1]}.mlp.experts.{key}": tensor})
    assert_refused(folder, f"experts.{key.partition('.lora_')[0]}.*{cause}")
