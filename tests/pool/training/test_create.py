"""`create` against PEFT's `get_peft_model`, in what it makes and in where training takes it."""

import copy

import peft
import pytest
import torch
import transformers

import lora_ops
from tests.pool.models import logits, tiny, tokens, with_peft
from tests.pool.training.test_gradients import EXPERTS, frozen

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:attach left out")

TIED = {"tie_word_embeddings": True}
CASES = {
    "defaults": ("llama", {}, {}),
    "patterns": (
        "llama",
        {},
        {
            "target_modules": "all-linear",
            "exclude_modules": ["k_proj"],
            "use_rslora": True,
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"layers.0.mlp.down_proj": 3},
        },
    ),
    "copies": (
        "llama",
        {},
        {"modules_to_save": ["lm_head", "embed_tokens", "norm"], "init_lora_weights": False},
    ),
    "tied": ("llama", TIED, {"target_modules": ["embed_tokens", "v_proj"], "ensure_weight_tying": True}),
    "tied copies": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "classifier": ("roberta", {}, {"task_type": "SEQ_CLS", "target_modules": "all-linear"}),
    "conv1d": ("gpt2", {}, {"modules_to_save": ["c_fc", "ln_f"], "fan_in_fan_out": True}),
    "all experts": ("qwen3_moe", {}, {"target_modules": "all-linear"}),
    "named experts": ("gpt_oss", {}, {"target_modules": ["v_proj"], "target_parameters": EXPERTS}),
    "no experts": ("gpt_oss", {}, {"target_modules": "all-linear"}),
}


def steps(model, parameters, ids, rows=slice(None), **options):
    optimiser = torch.optim.SGD(parameters, lr=0.02, momentum=0.5)
    for _ in range(3):
        model(input_ids=ids, **options).logits[rows].logsumexp(-1).mean().backward()
        optimiser.step()
        optimiser.zero_grad()


@pytest.mark.parametrize(("family", "sizes", "fields"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("num_slots", [2, 8])
def test_a_config_trains_as_in_peft(family, sizes, fields, num_slots, tmp_path):
    base, ids = frozen(family, num_hidden_layers=1, **sizes), tokens(3)
    ids[1, 1] = 0  # padding
    model = copy.deepcopy(base)
    pool = lora_ops.attach(model, num_slots, 4)
    pool.create("other", rank=2)
    pool.create("a", config=peft.LoraConfig(r=4, lora_alpha=6, **fields))
    theirs = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=4, lora_alpha=6, **fields)).eval()
    trained = [tensor for tensor in theirs.parameters() if tensor.requires_grad]
    assert sum(map(torch.numel, pool.parameters("a"))) == sum(
        map(torch.numel, {tensor.data_ptr(): tensor for tensor in trained}.values())
    )
    assert not peft.set_peft_model_state_dict(theirs, pool.state_dict("a")).unexpected_keys

    before = logits(theirs, ids[1:2])
    steps(theirs, trained, ids[1:2])
    with pool.use(["other", "a", None]):
        steps(model, pool.parameters("a"), ids, 1)
        ours = logits(model, ids)[1:2]
    assert (ours - before).abs().max() > 3e-3
    torch.testing.assert_close(ours, logits(theirs, ids[1:2]), atol=1e-4, rtol=0)
    pool.save("a", tmp_path)
    torch.testing.assert_close(logits(with_peft(base, tmp_path), ids[1:2]), ours, atol=1e-4, rtol=0)

    # A loaded copy trains the same parameters, and a load over the first puts its values back.
    pool.load("copy", tmp_path)
    kept = dict(pool.named_parameters("copy"))
    with torch.no_grad():
        for parameter in pool.parameters("a"):
            parameter.zero_()
    pool.load("a", tmp_path)
    torch.testing.assert_close(dict(pool.named_parameters("a")), kept, atol=0, rtol=0)


def test_the_arguments_make_what_a_config_does():
    pool = lora_ops.attach(frozen("bert"), 2, 4)
    pool.create("a", 4, 6, "all-linear", 0.1, ["classifier"])
    fields = {
        "r": 4,
        "lora_alpha": 6,
        "lora_dropout": 0.1,
        "target_modules": "all-linear",
        "task_type": "SEQ_CLS",
    }
    pool.create("b", config=fields)
    assert pool.config("a") == pool.config("b")
    assert (pool.config("a")["lora_dropout"], pool.config("a")["modules_to_save"]) == (0.1, ["classifier"])
    state = pool.state_dict("a")
    torch.testing.assert_close({key: tensor.data for key, tensor in pool.named_parameters("a")}, state)


def test_attach_takes_all_linear():
    pool = lora_ops.attach(frozen(num_hidden_layers=1), 1, 4, "all-linear")
    pool.create("a", 4)
    assert len(pool.config("a")["target_modules"]) == 7


def test_copies_that_round_to_the_base_resume_exactly(tmp_path):
    pool = lora_ops.attach(frozen().bfloat16(), 1, 4)
    pool.create("a", 4, targets=["q_proj"], modules_to_save=["norm", "lm_head"])
    for parameter in pool.parameters("a"):
        parameter.data *= 1.0001
    expected = pool.state_dict("a")
    pool.save("a", tmp_path)
    pool.load("a", tmp_path)
    torch.testing.assert_close(pool.state_dict("a"), expected, atol=0, rtol=0)
    pool.load("b", tmp_path)
    assert dict(pool.named_parameters("b")).keys() == expected.keys()


def test_a_trained_classifier_merges():
    model, ids = frozen("bert"), tokens(2)
    pool = lora_ops.attach(model, 1, 4)
    pool.create("a", 4, targets=["query"], modules_to_save=["classifier"])
    with pool.use("a"):
        steps(model, pool.parameters("a"), ids)
        expected = logits(model, ids)
    torch.testing.assert_close(logits(pool.merge("a"), ids), expected)


@pytest.mark.parametrize("num_slots", [2, 4])
def test_a_diverged_copy_of_a_module_harms_no_other(num_slots):
    model, found = frozen(), []
    pool = lora_ops.attach(model, num_slots, 4)
    pool.create("a", 4, targets=["v_proj"])
    pool.create("b", 4, targets=["v_proj"], modules_to_save=["norm", "lm_head", "embed_tokens"])
    for _ in range(2):
        with pool.use(["a", "b", None]):
            model(tokens(3)).logits.square().sum().backward()
        found.append([tensor.grad.clone() for tensor in pool.parameters("a")])
        torch.optim.SGD(pool.parameters("a")).zero_grad()
        for parameter in pool.parameters("b"):
            parameter.data.fill_(torch.nan)
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_a_tied_adapter_refuses_an_untied_load():
    pool = lora_ops.attach(frozen(**TIED), 2, 4)
    pool.create("a", config={"r": 4, "target_modules": ["embed_tokens"], "ensure_weight_tying": True})
    pool.create("b", 4, targets=["embed_tokens", "lm_head"])
    with pytest.raises(ValueError, match="tied weights, which differ"):
        pool.load("a", pool.state_dict("b"), config=pool.config("b"))


def test_peft_loads_a_default_adapter_of_whisper(tmp_path):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=96, d_model=16, num_mel_bins=4, max_source_positions=4, **sizes, **ids
    )
    base = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    model, inputs = (
        copy.deepcopy(base),
        {"input_features": torch.randn(2, 4, 8), "decoder_input_ids": tokens(2)},
    )
    pool = lora_ops.attach(model, 1, 4)
    pool.create("a", 4)
    for parameter in pool.parameters("a"):
        torch.nn.init.normal_(parameter, std=0.05)
    pool.save("a", tmp_path)
    ours = model(**inputs, adapter_names=["a", "a"]).logits
    torch.testing.assert_close(with_peft(base, tmp_path)(**inputs).logits, ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dropout": 1.5}, ValueError, "dropout must be a number from 0 to 1"),
        ({"dropout": float("nan")}, ValueError, "dropout must be a number from 0 to 1"),
        ({"modules_to_save": ["score"]}, ValueError, "'score', which matches no module"),
        ({"modules_to_save": "lm_head"}, ValueError, "modules_to_save must be a list"),
        ({"modules_to_save": ["q_proj"]}, ValueError, "select no layer"),
        ({"config": {"r": 4}, "rank": 4}, ValueError, "config takes the place of"),
        ({"config": "folder"}, TypeError, "config must be a LoraConfig"),
        ({"config": {"r": 64, "target_modules": ["q_proj"]}}, ValueError, "rank 64"),
        ({"config": {"target_modules": ["nothing"]}}, ValueError, "select no layer"),
        (
            {"config": {"target_modules": ["q_proj", "v_proj"]}},
            ValueError,
            "v_proj, which attach has not adapted",
        ),
        ({"config": {"lora_bias": True}}, ValueError, "cannot be trained.*lora_bias"),
        ({"config": {"init_lora_weights": "pissa"}}, ValueError, "init_lora_weights = 'pissa'"),
        ({"config": {"layer_replication": [[0, 1]]}}, ValueError, "layer_replication"),
    ],
)
def test_bad_arguments_leave_no_adapter(arguments, error, message):
    pool = lora_ops.attach(tiny("llama", num_hidden_layers=1), 1, 16, ["q_proj"])
    with pytest.raises(error, match=message):
        pool.create("a", **arguments)
    assert pool.names() == []


@pytest.mark.parametrize(
    "targets", ["all-linear", ["q_proj", "down_proj"], ["q_proj", "w2", "gate"]], ids=str
)
@pytest.mark.parametrize("model_type", ["gemma4_text", "granitemoe", "mixtral", "olmoe", "qwen3_moe"])
def test_experts_answer_to_the_names_of_modules_only_where_peft_lets_them(model_type, targets):
    sizes = dict(
        hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=2, head_dim=8
    )
    experts = dict(num_experts=2, num_local_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    gemma = dict(enable_moe_block=True, top_k_experts=1, hidden_size_per_layer_input=0)
    fields = sizes | experts | (gemma if model_type == "gemma4_text" else {})
    config = transformers.AutoConfig.for_model(model_type, vocab_size=8, num_hidden_layers=1, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    theirs = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, target_modules=targets))
    pool = lora_ops.attach(model, 1, 4)
    pool.create("a", config=peft.LoraConfig(r=2, target_modules=targets))
    assert pool.state_dict("a").keys() == peft.get_peft_model_state_dict(theirs).keys()
