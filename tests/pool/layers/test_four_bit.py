"""4-bit checkpoints run on packed weights, of which there is one copy, and come back as they were."""

import copy
import gc
import weakref
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers

import lora_ops
from lora_ops.pool import patches
from lora_ops.pool.layers.four_bit import compressed_tensors, packed_module
from lora_ops.pool.pool import adapted_model
from tests.pool.layers import four_bit_checkpoints as checkpoints
from tests.pool.layers.four_bit_checkpoints import SIZES, load
from tests.pool.models import logits, save_adapter, tiny, tokens, with_peft
from tests.support.back_ends import needs_triton, running_on

bnb = pytest.importorskip("bitsandbytes")
pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore")

EXPERTS = dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
WRITERS = {
    "nf4": lambda to: checkpoints.write_bitsandbytes(to, quant_type="nf4", use_double_quant=True),
    "bnb_fp4": lambda to: checkpoints.write_bitsandbytes(to, quant_type="fp4"),
    "int4": lambda to: checkpoints.write_compressed(to, "W4A16"),
    "int4 with zeros": lambda to: checkpoints.write_compressed(to, "W4A16_ASYM"),
    "int4 by channel": lambda to: checkpoints.write_compressed(to, dict(num_bits=4, strategy="channel")),
    "nvfp4": lambda to: checkpoints.write_compressed(to, "NVFP4A16", torch.bfloat16),
    "mxfp4": lambda to: checkpoints.write_compressed(to, "MXFP4A16", torch.bfloat16),
    "int4 experts": lambda to: checkpoints.write_compressed_experts(to, "W4A16"),
    "mxfp4 experts": lambda to: checkpoints.write_compressed_experts(to, "MXFP4A16"),
    "gpt-oss": checkpoints.write_mxfp4,
}


class Checkpoint:
    def __init__(self, kind, folder):
        self.kind, self.folder = kind, WRITERS[kind](folder / "model")
        self.has_experts = kind.endswith("experts") or kind == "gpt-oss"
        self.wide = self._widened()
        fields = EXPERTS if self.has_experts else {"target_modules": "all-linear"}
        self.adapter = save_adapter(self.wide, folder / "adapter", **fields)

    def load(self):
        with checkpoints.mxfp4_kernels():
            return load(self.folder)

    def _widened(self):
        """A plain float32 model, with the values that the checkpoint's own library gives its weights."""
        if self.kind in ("nf4", "bnb_fp4"):
            return self.load().dequantize().float()
        config = transformers.Mxfp4Config if self.kind == "gpt-oss" else transformers.CompressedTensorsConfig
        return load(self.folder, quantization_config=config(dequantize=True)).float()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    known = {}
    return lambda kind: (
        known.get(kind) or known.setdefault(kind, Checkpoint(kind, tmp_path_factory.mktemp("4")))
    )


def assert_near(found, expected, dtype):
    assert (found.float() - expected).norm() <= (1e-4 if dtype == torch.float32 else 3e-2) * expected.norm()


def assert_same_state(found, expected):
    assert list(found) == list(expected)
    for key, tensor in expected.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (found[key], tensor))), key


def packed_paths(pool):
    return [layer.path for layer in adapted_model(pool).layers.values() if layer.base_bytes]


@pytest.mark.parametrize("kind", WRITERS)
def test_a_mixed_batch_and_its_gradients_match_peft_on_the_wide_weights(written, kind):
    checkpoint, ids = written(kind), tokens(2)
    model = checkpoint.load().requires_grad_(False)
    pool = lora_ops.attach(model, 2, 4)
    assert len(packed_paths(pool)) == {"int4 experts": 5, "mxfp4 experts": 5, "gpt-oss": 1}.get(kind, 7)
    assert_near(logits(model, ids), bare := logits(checkpoint.wide, ids), model.dtype)
    pool.load("a", checkpoint.adapter)
    theirs = peft.PeftModel.from_pretrained(
        copy.deepcopy(checkpoint.wide), checkpoint.adapter, is_trainable=True
    )
    expected = theirs(ids[:1]).logits
    assert (expected - bare[0]).norm() > 0.1 * bare[0].norm()
    with pool.use(["a", None]):
        assert_near(logits(model, ids), torch.cat([expected, bare[1:]]), model.dtype)
    parameters = dict(pool.named_parameters("a"))
    model(ids, adapter_names=["a", None]).logits[0].float().square().sum().backward()
    expected.square().sum().backward()
    key = "base_model.model.model.layers.0.self_attn.q_proj.lora_A"
    wanted = theirs.get_parameter(f"{key}.default.weight").grad
    assert_near(parameters[f"{key}.weight"].grad, wanted, model.dtype)


@pytest.mark.parametrize("kind", WRITERS)
def test_the_original_bytes_come_back(written, kind):
    model = written(kind).load()
    before, names = copy.deepcopy(model.state_dict()), [name for name, _ in model.named_parameters()]
    pool = lora_ops.attach(model, 1, 4, ["q_proj"])
    logits(model, tokens(1))
    assert_same_state(model.state_dict(), before)
    pool.detach()
    assert_same_state(model.state_dict(), before)
    assert [name for name, _ in model.named_parameters()] == names
    if kind != "gpt-oss":  # whose kernels are not here
        assert_near(logits(model, tokens(1)), logits(written(kind).wide, tokens(1)), model.dtype)


@pytest.mark.parametrize("kind", ["nf4", "int4 with zeros", "gpt-oss"])
@pytest.mark.parametrize("is_detached", [False, True])
def test_save_pretrained_writes_the_checkpoint_again(written, kind, is_detached, tmp_path):
    pool = lora_ops.attach(model := written(kind).load(), 1, 4)
    if is_detached:
        pool.detach()
    # With or without a pool, transformers cannot undo its renaming of bitsandbytes' keys.
    model.save_pretrained(tmp_path, save_original_format=kind != "nf4")
    found, expected = (
        dict(sorted(safetensors.torch.load_file(folder / "model.safetensors").items()))
        for folder in (tmp_path, written(kind).folder)
    )
    assert_same_state(found, expected)


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("nf4", "mlp.up_proj.weight"),
        ("int4", "mlp.up_proj.weight_packed"),
        ("int4 experts", "mlp.experts.down_proj"),
    ],
)
def test_there_is_one_copy_and_outside_code_cannot_read_it(written, kind, path):
    model, (owner, _, name) = written(kind).load(), path.rpartition(".")
    module = model.model.layers[0].get_submodule(owner)
    original, dtype = weakref.ref(getattr(module, name)), getattr(module, name).dtype
    pool = lora_ops.attach(model, 1, 4)
    gc.collect()
    assert original() is None
    weight = getattr(module, name)
    assert (weight.dtype, weight.device.type) == (dtype, "cpu")
    for read in (
        lambda: weight.data,
        lambda: F.linear(torch.ones(128), weight),
        lambda: torch.ones(1) @ weight,
    ):
        with pytest.raises((AttributeError, RuntimeError), match="packed for lora-ops"):
            read()
    wide = sum(weight.numel() for weight in written(kind).wide.model.layers.parameters())
    assert 0.45 < pool.memory()["base"] / wide < 0.7


@pytest.mark.parametrize("kind", ["nf4", "int4 experts", "gpt-oss"])
def test_a_created_adapter_trains_with_dropout_and_checkpointing_and_peft_loads_it(written, kind, tmp_path):
    checkpoint, ids = written(kind), tokens(2)
    model = checkpoint.load().requires_grad_(False).train()
    model.gradient_checkpointing_enable()
    pool = lora_ops.attach(model, 2, 8)
    pool.create("a", config={"r": 4, "lora_dropout": 0.1, **(EXPERTS if checkpoint.has_experts else {})})
    optimiser, losses = torch.optim.Adam(pool.parameters("a"), 1e-2), []
    for _ in range(4):
        losses.append(model(ids, labels=ids, adapter_names=["a", "a"]).loss)
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < 0.95 * losses[0]
    assert any("experts" in key for key in pool.state_dict("a")) == checkpoint.has_experts
    pool.save("a", tmp_path)
    with pool.use("a"):
        assert_near(logits(model.eval(), ids), logits(with_peft(checkpoint.wide, tmp_path), ids), model.dtype)
    with pytest.raises(ValueError, match="quantised"):
        pool.merge("a")


def test_layers_that_are_no_targets_run_too_and_a_copy_is_whole(written, tmp_path):
    checkpoint, ids = written("int4"), tokens(2)
    pool = lora_ops.attach(model := checkpoint.load(), 1, 4, ["q_proj", "v_proj"])
    assert len(packed_paths(pool)) == 7
    with pytest.raises(ValueError, match="not among the targets"):
        pool.load("a", checkpoint.adapter)
    pool.load("a", folder := save_adapter(checkpoint.wide, tmp_path, use_dora=True))
    expected = logits(with_peft(checkpoint.wide, folder), ids)
    twin, twins_pool = copy.deepcopy((model, pool))
    pool.detach()
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    with twins_pool.use("a"), torch.no_grad():
        for run in (twin, compiled):
            assert_near(run(ids, use_cache=False).logits, expected, torch.float32)


@needs_triton
@torch.no_grad()
def test_the_kernels_serve_a_packed_layer_by_the_short_way():
    layers = torch.nn.Sequential(*(bnb.nn.LinearNF4(64, 64).to("cpu") for _ in range(2))).bfloat16()
    for layer in layers:
        layer.compute_dtype = torch.bfloat16
    pool, x = lora_ops.attach(layers, 1, 4, ["0"]), torch.randn(2, 64).bfloat16()
    pool.create("a", 4)
    torch.nn.init.normal_(pool.parameters("a")[1], std=0.1)
    expected = layers(x, adapter_names=["a", None]).float()
    with (
        running_on("interpreter"),
        mock.patch("lora_ops.pool.layers.linear.linear", side_effect=AssertionError("the long way")),
        mock.patch("lora_ops.pool.layers.four_bit.linear.linear", side_effect=AssertionError("the long way")),
    ):
        assert_near(layers(x, adapter_names=["a", None]), expected, torch.bfloat16)


@pytest.mark.parametrize("block_size", [32, 256])
def test_other_block_sizes_and_an_input_of_another_dtype(block_size):
    layer = bnb.nn.Linear4bit(512, 8, quant_type="nf4")
    layer.weight.blocksize = block_size
    model, x = torch.nn.Sequential(layer.to("cpu")).train(), torch.randn(3, 512)
    expected = model(x).detach()
    assert packed_paths(lora_ops.attach(model, 1, 4)) == ["0"]
    assert_near(model(x), expected, torch.float32)
    assert model(x.half()).dtype == torch.float16


@pytest.mark.parametrize(
    ("dtype", "size", "bits"),
    [
        (torch.bfloat16, 1, 4.25),
        (torch.bfloat16, 1e-6, 4.5),
        (torch.bfloat16, 1e7, 4.5),
        (torch.float32, 1, 4.5),
    ],
)
def test_double_quantised_scales_take_16_bits_where_those_hold_them(dtype, size, bits):
    layer = bnb.nn.Linear4bit(512, 64, False, dtype, quant_type="nf4").to(dtype)
    layer.weight.data *= size
    model, x = torch.nn.Sequential(layer.to("cpu")).train(), torch.randn(3, 512, dtype=dtype)
    expected = model(x).detach()
    scales_on_host = layer.weight.quant_state.absmax.nbytes
    assert 8 * (lora_ops.attach(model, 1, 4).memory()["base"] - scales_on_host) == bits * 512 * 64
    assert_near(model(x).float(), expected.float(), dtype)


def test_a_model_prepared_for_qlora_still_multiplies_in_16_bits(tmp_path):
    model = load(checkpoints.write_bitsandbytes(tmp_path, compute_dtype="bfloat16"), dtype=torch.bfloat16)
    expected = logits(model := peft.prepare_model_for_kbit_training(model), tokens(1))
    pool = lora_ops.attach(model, 1, 4, ["q_proj"])
    pool.create("a", 4)
    assert {layer.lora.dtype for layer in adapted_model(pool).layers.values()} == {torch.bfloat16}
    found = model.train()(tokens(1), adapter_names=["a"]).logits
    assert_near(found, expected, torch.bfloat16)
    found.sum().backward()
    assert pool.parameters("a")[1].grad.any()


def test_changes_to_a_packed_weight_are_refused(written):
    pool = lora_ops.attach(model := written("int4").load(), 1, 4)
    state = model.state_dict()
    model.load_state_dict(state)
    state["model.layers.0.mlp.up_proj.weight_scale"] *= 2
    with pytest.raises(ValueError, match="weight_scale is packed for lora-ops: detach"):
        model.load_state_dict(state)
    with pytest.raises(ValueError, match="quantised"):
        pool.create("a", 4, targets=["q_proj"], modules_to_save=["up_proj"])
    layer = model.model.layers[0].mlp.up_proj
    layer.weight_packed = torch.nn.Parameter(state["model.layers.0.mlp.up_proj.weight_packed"], False)
    with pytest.raises(ValueError, match="up_proj was replaced after attach"):
        logits(model, tokens(1))


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("int4", "up_proj.weight"),
        ("int4", "up_proj.weight_scale"),
        ("int4 experts", "experts.down_proj"),
        ("gpt-oss", "experts.down_proj"),
    ],
)
def test_no_write_to_a_packed_weight_is_ignored(written, kind, path):
    pool = lora_ops.attach(model := written(kind).load(), 1, 4)
    owner, name = path.split(".")
    weight = getattr(module := model.model.layers[0].mlp.get_submodule(owner), name)
    zeros = torch.zeros(weight.shape, dtype=model.dtype)
    with pytest.raises(AttributeError, match="packed for lora-ops"):
        weight.data = zeros
    setattr(module, name, other := torch.nn.Parameter(zeros))
    with pytest.raises(ValueError, match="after attach: detach"):
        logits(model, tokens(1))
    pool.detach()
    assert getattr(module, name) is other


def test_a_refused_state_dict_loads_nothing_and_missing_keys_are_named(written):
    pool = lora_ops.attach(model := written("int4").load(), 1, 4)
    before = copy.deepcopy(model.state_dict())
    other = {key: tensor + ("embed" in key or "mlp" in key) for key, tensor in before.items()}
    for owner, prefix in ((model, ""), (torch.nn.Sequential(model), "0.")):
        with pytest.raises(ValueError, match="packed for lora-ops"):
            owner.load_state_dict({prefix + key: tensor for key, tensor in other.items()})
        assert_same_state(model.state_dict(), before)
    assert sorted(model.load_state_dict({}, strict=False).missing_keys) == sorted(before)
    pool.detach()
    model.load_state_dict(other)
    assert_same_state(model.state_dict(), other)


@pytest.mark.parametrize("kind", ["int4", "int4 experts"])
def test_a_model_that_was_cast_meanwhile_runs_after_detach(written, kind):
    model, expected = written(kind).load(), written(kind).load().to(torch.float16).state_dict()
    pool = lora_ops.attach(model, 1, 4)
    model.to(torch.float16).to("cpu")
    assert_same_state(model.state_dict(), expected)
    pool.detach()
    assert_same_state(model.state_dict(), expected)
    assert_near(logits(model, tokens(1)), logits(written(kind).wide, tokens(1)), torch.float16)


def test_a_part_of_a_model_that_is_still_compressed_is_refused(written):
    model, ids = written("int4").load(), tokens(1)
    with pytest.raises(ValueError, match="Attach the whole model"):
        lora_ops.attach(model.model, 1, 4)
    expected = logits(model, ids)
    lora_ops.attach(model.model, 1, 4)
    assert_near(logits(model, ids), expected, torch.float32)


@pytest.mark.parametrize("kind", ["nf4", "int4 experts", "gpt-oss"])
def test_packed_layers_still_run_after_transformers_rebinds_forwards(written, kind):
    lora_ops.attach(model := written(kind).load(), 1, 4)
    expected, block = logits(model, tokens(1)), model.model.layers[0].mlp
    with patches.keeping_forwards(model):
        for module in block.modules():
            module.forward = type(module).forward.__get__(module)
        if kind == "gpt-oss":
            block.forward = mock.Mock(side_effect=AssertionError("a kernel that reads the weights"))
    assert torch.equal(logits(model, tokens(1)), expected)


def test_an_attach_that_fails_halfway_leaves_the_model_whole(written):
    model, take, count = written("nf4").load(), packed_module.PackedModule.take, iter(range(7))
    before = copy.deepcopy(model.state_dict())

    def failing(packed):
        take(packed)
        if next(count) == 3:
            raise KeyboardInterrupt

    with mock.patch.object(packed_module.PackedModule, "take", failing), pytest.raises(KeyboardInterrupt):
        lora_ops.attach(model, 1, 4)
    assert_same_state(model.state_dict(), before)
    assert len(packed_paths(lora_ops.attach(model, 1, 4))) == 7


@pytest.mark.parametrize("case", ["storage for FSDP", "8 bits", "rounded inputs"])
def test_a_layout_that_is_not_known_keeps_its_forward(case, tmp_path):
    if case == "storage for FSDP":
        folder = checkpoints.write_bitsandbytes(tmp_path / "model", quant_storage="float32")
    else:
        folder = checkpoints.write_compressed(tmp_path / "model", "W8A16" if case == "8 bits" else "W4A8")
    adapter = save_adapter(tiny("llama", **SIZES, attention_bias=True), tmp_path / "adapter")
    model, theirs, ids = load(folder), load(folder), tokens(1)
    logits(theirs, ids)
    pool = lora_ops.attach(model, 1, 4)
    pool.load("a", adapter)
    assert not packed_paths(pool)
    with pool.use("a"):
        assert_near(
            logits(model, ids), logits(peft.PeftModel.from_pretrained(theirs, adapter), ids), torch.float32
        )


def test_experts_with_other_values_stay_wide(written):
    model, ids = written("int4 experts").load(), tokens(1)
    (weight := model.model.layers[0].mlp.experts.down_proj).data[-1, -1].normal_(std=0.01)
    pool = lora_ops.attach(model, 1, 4)
    assert len(packed_paths(pool)) == 4
    assert model.model.layers[0].mlp.experts.down_proj is weight
    assert_near(logits(model, ids), logits(written("int4 experts").wide, ids), torch.bfloat16)


def test_mxfp4_in_a_layout_that_cannot_be_undone_is_refused(written):
    model = written("gpt-oss").load()
    with (
        mock.patch.object(checkpoints.Shuffled, "swizzle_data", lambda _, data: data),
        pytest.raises(ValueError, match="unknown layout"),
    ):
        lora_ops.attach(model, 1, 4, ["experts"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["int4", "fp4"])
def test_any_widened_codes_are_found_again(name, dtype):
    torch.manual_seed(0)
    codes = torch.randint(16, (2, 512, 64), dtype=torch.uint8)
    codes[:, :256] = codes[:, :256].clamp(*((6, 11) if name == "int4" else (0, 3)))
    codes[:, 0] = 8
    scales = (torch.rand(2, 512, 2) * 0.02 + 1e-3).to(dtype)
    weight = lora_ops.pack_weight(codes, scales, format=name).dequantize(dtype)
    found = compressed_tensors._packed(weight, name, 32).dequantize(dtype)
    assert_same_state({"weight": found}, {"weight": weight})


@pytest.mark.gpu
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
def test_bitsandbytes_on_a_gpu(quant_type):
    layers = (bnb.nn.Linear4bit(512, 512, True, torch.bfloat16, quant_type=quant_type) for _ in range(2))
    model = torch.nn.Sequential(*layers).bfloat16().cuda().requires_grad_(False)
    x, before = torch.randn(2, 40, 512).bfloat16().cuda().requires_grad_(), copy.deepcopy(model.state_dict())

    def results():
        return (y := model(x)).detach().float(), torch.autograd.grad(y.float().square().sum(), x)[0].float()

    expected, pool = results(), lora_ops.attach(model, 1, 16, ["0"])
    assert len(packed_paths(pool)) == 2
    pool.create("a")
    with pool.use(["a", None]):
        for pair in zip(results(), expected, strict=True):
            assert_near(*pair, torch.bfloat16)
        with torch.no_grad():
            assert_near(model(x), expected[0], torch.bfloat16)
    pool.detach()
    assert_same_state(model.state_dict(), before)
    assert torch.equal(results()[0], expected[0])
