import importlib.util
import json

import pytest
import torch

from lora_ops import cli
from lora_ops.bench.model import setups, suite, weights
from lora_ops.bench.model.steps import steps_of

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

SIZES = dict(vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
DENSE, EXPERTS = (
    dict(intermediate_size=48),
    dict(moe_intermediate_size=24, num_experts=4, num_experts_per_tok=2, head_dim=16),
)


@pytest.fixture(autouse=True)
def tiny_models(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(suite, "_ROUNDS", {"decode": 1, "prefill": 1})
    monkeypatch.setattr(suite, "_ROUNDS_BESIDE_GRAPHS", 1)
    for name, setup in setups.SETUPS.items():
        config = setup.config | SIZES | (EXPERTS if setup.has_experts else DENSE)
        monkeypatch.setitem(setups.SETUPS, name, setup._replace(config=config, sequences=8, prompt_tokens=5))


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs one model on the CPU, and returns its records."""

    def run(name, **changes):
        monkeypatch.setitem(setups.SETUPS, name, setups.SETUPS[name]._replace(device="cpu", **changes))
        cli.main(["bench", "--suite", "model", "--model", name, "--output", str(tmp_path)])
        saved = json.loads((tmp_path / "model.json").read_text())
        assert (saved["version"], saved["complete"]) == (2, True)
        return saved["models"][name]["records"]

    return run


def steps(records):
    timed = [record for record in records if "implementation" in record]
    return {(step["phase"], step["implementation"]): step.get("mode", step["status"]) for step in timed}


def test_without_a_gpu_the_small_model_decodes_beside_peft(tmp_path, capsys):
    cli.main(["bench", "--suite", "model", "--output", str(tmp_path)])
    ((name, model),) = json.loads((tmp_path / "model.json").read_text())["models"].items()
    check, base, ours, peft = model["records"]
    assert (name, check["compared"], peft["implementation"]) == ("smollm", 8, "peft")
    assert ours["of_base"] == pytest.approx(base["us"] / ours["us"])
    assert ours["tokens_per_s"] == pytest.approx(8e6 / ours["us"])
    assert capsys.readouterr().out.count("tokens/s") == 3


@pytest.mark.usefixtures("fake_graphs")
def test_the_compiled_path_traces_each_region_once_for_an_implementation_and_phase(run, monkeypatch):
    graphs, compile = [], torch.compile

    def back_end(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    monkeypatch.setattr(torch, "compile", lambda call, **options: compile(call, backend=back_end, **options))
    records = run("llama")
    # The embedding, a layer and the head.
    assert [graph.count("lora.linear.default") for graph in graphs] == [0, 0, 0] * 2 + [0, 7, 1] * 2
    modes = {"base": "graph", "lora-ops": "graph", "peft": "eager"}
    assert steps(records) == {(phase, name): modes[name] for phase in ("decode", "prefill") for name in modes}
    parameters = 2 * 16 * ((32 + 32) * 2 + (32 + 16) * 2 + (32 + 48) * 3)
    assert (records[-1]["kind"], records[-1]["bytes"]) == ("swap", 4 * parameters)


def test_with_experts_peft_checks_one_adapter_and_gets_no_figure(run, capsys):
    records = run("qwen", compiled=False)
    assert (records[0]["compared"], steps(records)["prefill", "peft"]) == (1, "unsupported")
    assert "cannot mix adapters on experts" in capsys.readouterr().out


def test_without_peft_the_others_are_timed(run, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "peft" and find(name, *rest))
    assert list(steps(run("smollm")).values()) == ["eager", "eager", "absent"]


@pytest.mark.parametrize(("alpha", "message"), [(0, "changes the logits by"), (15, "off PEFT's by")])
def test_wrong_logits_end_the_run_before_any_timing(run, monkeypatch, capsys, alpha, message):
    """The pool is loaded first, and it alone gets the wrong alpha."""
    right, wrong = weights.adapter_config, iter([{"lora_alpha": alpha}] * setups.ADAPTERS)
    monkeypatch.setattr(weights, "adapter_config", lambda setup: right(setup) | next(wrong, {}))
    with pytest.raises(SystemExit, match=message):
        run("smollm")
    assert "tokens/s" not in capsys.readouterr().out


def test_repeated_steps_give_the_logits_of_an_ordinary_model_without_a_cache():
    setup, tokens = setups.SETUPS["llama"], torch.arange(12).view(2, 6)
    tensors = weights.random_weights(setup, torch.empty(0))
    ordinary = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**setup.config)
    )
    ordinary.load_state_dict(tensors)
    expected = ordinary(tokens).logits
    passes = steps_of(weights.model_on(tensors, setup), tokens)
    for phase, position in [("prefill", -2), ("decode", -1), ("decode", -1), ("prefill", -2)]:
        passes[phase]()
        torch.testing.assert_close(passes[phase].logits, expected[:, position])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--suite model --model llama", "--model llama needs a GPU"),
        ("--suite model --rows 4", "has no sweeps, so it cannot be used with --rows"),
        ("--model smollm", "leaves out --suite model"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        cli.main(["bench", "--output", str(tmp_path), *flags.split()])
