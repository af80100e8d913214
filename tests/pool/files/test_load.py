import json
import os
import shutil

import peft
import pytest
import safetensors.torch
import torch
from torch import nn

import lora_ops
from lora_ops.pool.peft import patterns
from tests.pool.models import CONFIG, WEIGHTS, assert_matches_peft, llama, peft_logits, save_adapter, tokens

LAST = "base_model.model.model.layers.1.self_attn.v_proj"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4096\n"

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


@pytest.fixture
def folder(chat, tmp_path):
    """A copy of an adapter, to edit."""
    return shutil.copytree(chat, tmp_path / "edited")


@pytest.fixture
def assert_refused(model, base, pool, sql):
    """A load over "sql" must raise, and leave "sql" serving."""

    def check(folder, message):
        with pytest.raises(ValueError, match=message):
            pool.load("sql", folder)
        with pool.use("sql"):
            assert_matches_peft(model, base, [sql])

    return check


@pytest.mark.parametrize(
    "fields",
    [
        {"r": 1},
        {"r": 16, "use_rslora": True},
        {"rank_pattern": {"layers.1.self_attn.q_proj": 9, "q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"rank_pattern": {r"^model\.layers\.0.*": 6, "proj": 3}, "use_rslora": True},
        {"alpha_pattern": {"q_proj|v_proj": 2.5}},
        {"target_modules": ["lm_head", "down_proj"]},
        {"layers_to_transform": [1], "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"safe_serialization": False},
        *({"init_lora_weights": init} for init in (False, "gaussian", "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_matches_peft(model, base, pool, sql, tmp_path, fields):
    pool.load("new", save_adapter(base, tmp_path, **fields))
    with pool.use(["new", None, "sql"]):
        assert_matches_peft(model, base, [tmp_path, None, sql])


def test_a_tied_head_and_biases(tmp_path):
    base, model = (llama(tie_word_embeddings=True, attention_bias=True) for _ in range(2))
    for twin in (base, model):
        nn.init.ones_(twin.model.layers[0].self_attn.v_proj.bias)
    pool = lora_ops.attach(model, 1, 4)
    pool.load("a", save_adapter(base, tmp_path, target_modules=["lm_head", "v_proj"]))
    with pool.use([None, "a"]):
        assert_matches_peft(model, base, [None, tmp_path])


def test_rslora_scales_by_the_root_of_the_rank():
    model = nn.Sequential(nn.Linear(16, 16, bias=False))
    nn.init.zeros_(model[0].weight)
    pool = lora_ops.attach(model, 1, 16)
    identity = {f"base_model.model.0.lora_{matrix}.weight": torch.eye(16) for matrix in "AB"}
    pool.load("a", identity, config={"r": 16, "lora_alpha": 16, "use_rslora": True})
    with pool.use("a"):
        assert torch.equal(model(torch.eye(16)), 4 * torch.eye(16))


def test_a_state_dict_is_copied(model, base, pool, chat):
    tensors = {key: t.clone() for key, t in safetensors.torch.load_file(chat / WEIGHTS).items()}
    pool.load(
        "new", {key: nn.Parameter(t) for key, t in tensors.items()}, peft.LoraConfig.from_pretrained(chat)
    )
    for tensor in tensors.values():
        tensor.zero_()
    with pool.use("new"):
        assert_matches_peft(model, base, [chat])


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_a_file_may_change_after_the_load(model, base, tmp_path, safe_serialization):
    folder = save_adapter(base, tmp_path, safe_serialization, modules_to_save=["norm"], use_dora=True)
    expected, pool = peft_logits(base, [folder], tokens(1)), lora_ops.attach(model, 1, 4)
    pool.load("a", folder)
    [file] = folder.glob("adapter_model.*")
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    with pool.use("a"):
        torch.testing.assert_close(model(tokens(1)).logits, expected, atol=1e-4, rtol=0)


def test_an_old_config_with_a_byte_order_mark_and_crlf(model, base, pool, chat, folder):
    old = {"peft_type": "LORA", "r": 7, "enable_lora": None, "merge_weights": False}
    (folder / CONFIG).write_bytes(json.dumps(old, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    pool.load("old", str(folder))
    with pool.use("old"):
        assert_matches_peft(model, base, [chat])


def test_float32_files_load_onto_a_bfloat16_model(model, base, tmp_path):
    save_adapter(base, tmp_path, target_modules=["lm_head", "v_proj"])
    pool, ids = lora_ops.attach(model.bfloat16(), 1, 4), tokens(1)
    pool.load("a", tmp_path)
    exact = peft_logits(base, [tmp_path], ids)
    peft_error = (peft_logits(llama().bfloat16(), [tmp_path], ids) - exact).norm()
    with pool.use("a"):
        assert (model(ids).logits - exact).norm() < 2 * peft_error


@pytest.mark.parametrize("unload_first", [False, True])
def test_old_weights_do_not_survive_in_a_reused_slot(model, base, sql, tmp_path, unload_first):
    pool = lora_ops.attach(model, 1, 8)
    pool.load("a", sql)
    if unload_first:
        pool.unload("a")
    pool.load("a", save_adapter(base, tmp_path, r=2, target_modules=["q_proj"]))
    with pool.use("a"):
        assert_matches_peft(model, base, [tmp_path])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"init_lora_weights": "olora"}, "olora.*path_initial_model_for_weight_conversion"),
        ({"rank_pattern": {"v_proj": 17}}, "v_proj has rank 17, above the pool's max_rank of 16"),
    ],
    ids=str,
)
def test_unsupported_adapters_from_peft(base, assert_refused, tmp_path, fields, message):
    assert_refused(save_adapter(base, tmp_path, **fields), message)


def test_another_models_adapter(assert_refused, tmp_path):
    assert_refused(save_adapter(llama(hidden=64), tmp_path / "wide"), r"must be \[4, 32\].*got \[4, 64\]")
    assert_refused(save_adapter(llama(layers=3), tmp_path / "deep"), r"the model has no model\.layers\.2")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("bias", "some"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "novel"),
        ("alora_invocation_tokens", [0]),
        ("layer_replication", [[0, 2]]),
        ("target_parameters", "experts.down_proj"),
        ("trainable_token_indices", 0),
        ("use_something_new", True),
        ("use_rslora", "false"),
        ("r", 0),
        ("r", "7"),
        ("lora_alpha", float("nan")),
        ("lora_alpha", 1e300),
        ("rank_pattern", {"(": 2}),
        ("rank_pattern", ["q_proj"]),
        ("alpha_pattern", {"q_proj": None}),
    ],
    ids=str,
)
def test_bad_fields(assert_refused, folder, field, value):
    (folder / CONFIG).write_text(json.dumps({**json.loads((folder / CONFIG).read_text()), field: value}))
    assert_refused(folder, f"{CONFIG}: {field}")


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("base_model.model.nowhere.lora_A.weight", torch.ones(7, 32), "matches nothing"),
        ("stray", torch.ones(1), "matches nothing"),
        (f"{LAST}.lora_magnitude_vector", torch.ones(16), "is not supported"),
        (f"{LAST}.lora_B.weight", None, "is missing"),
        (f"{LAST}.lora_A.weight", None, "is missing"),
        (f"{LAST}.lora_A.weight", torch.ones(6, 32), "must be .* rank of 7"),
        (f"{LAST}.lora_B.weight", torch.full((16, 7), torch.nan), "has values that are not finite"),
        (f"{LAST}.lora_B.weight", torch.full((16, 7), 1e60, dtype=torch.float64), "has .* in torch.float32"),
        (f"{LAST}.lora_B.weight", torch.ones(16, 7, dtype=torch.int8), "must hold dense floating"),
        ("base_model.model.lm_head.base_layer.weight", torch.ones(97, 32), "is .* resized vocabulary"),
    ],
)
def test_bad_tensors(assert_refused, chat, folder, key, tensor, message):
    tensors = {**safetensors.torch.load_file(chat / WEIGHTS), key: tensor}
    safetensors.torch.save_file({k: t for k, t in tensors.items() if t is not None}, folder / WEIGHTS)
    assert_refused(folder, f"{WEIGHTS}: {key} {message}")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (WEIGHTS, lambda data: data[:-9], "is cut off"),
        (WEIGHTS, lambda data: b"", "is cut off"),
        (WEIGHTS, lambda data: LFS_POINTER, "is a Git LFS pointer"),
        (WEIGHTS, lambda data: safetensors.torch.save({}), "no LoRA tensors"),
        (CONFIG, lambda data: data[:-9], "is not JSON"),
        (CONFIG, lambda data: b"\x80\x81", "is not JSON"),
        (CONFIG, lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_bad_files(assert_refused, folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert_refused(folder, f"{file}.*{message}")


def test_missing_files(assert_refused, folder):
    assert_refused(folder / "nowhere", "nowhere is not a folder")
    for file in (WEIGHTS, CONFIG):
        (folder / file).unlink()
        assert_refused(folder, f"has no {file}")


def test_a_pickle_is_not_run(assert_refused, folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / WEIGHTS).unlink()
    torch.save({"key": MakesAFolder()}, folder / "adapter_model.bin")
    assert_refused(folder, r"adapter_model\.bin .* more than tensors")
    assert not (folder / "ran").exists()


def test_bad_arguments(pool, sql):
    with pytest.raises(TypeError, match="name must be a string"):
        pool.load(None, sql)
    with pytest.raises(TypeError, match="source must be"):
        pool.load("new", 3)
    with pytest.raises(TypeError, match="config must be"):
        pool.load("new", {})
    with pytest.raises(ValueError, match="state dict only"):
        pool.load("new", sql, config={})


def test_a_pattern_that_never_finishes_is_blamed_on_the_config(pool, sql):
    fields = {"r": 4, "alpha_pattern": {r"(.|..|.*)*(?<=\d)(?<!\d)": 2}}
    with pytest.raises(ValueError, match=r"^config of 'sql': alpha_pattern key"):
        pool.load("sql", safetensors.torch.load_file(sql / WEIGHTS), config=fields)


def test_create_has_the_same_bounds_as_a_config(pool, monkeypatch):
    with pytest.raises(ValueError, match="below 1e38"):
        pool.create("new", alpha=1e300)
    monkeypatch.setattr(patterns, "Budget", lambda size, seconds, make=patterns.Budget: make(size, 0.05))
    with pytest.raises(ValueError, match=r"^targets .* too long to match"):
        pool.create("new", targets=r"(.|..|.*)*(?<=\d)(?<!\d)")
