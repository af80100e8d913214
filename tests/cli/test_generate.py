import shutil
import sys

import pytest
import torch

from lora_ops import cli

peft = pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

WORDS = ["<end>", "<start>", "user", "bot", *"abcdefghijkl"]
TEMPLATE = "<start> user {{ messages[0].content }}{% if add_generation_prompt %} bot{% endif %}"
PROMPTS = [("a b c d e", "low"), ("f", None), ("g h", "high"), ("i j k", "low")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model whose tokenizer has no pad token and pads on the right, and two adapters."""
    folder = tmp_path_factory.mktemp("generate")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<start> $A", None, [("<start>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), max_position_embeddings=32, initializer_range=0.5, eos_token_id=0, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.generation_config.do_sample = True
    model.save_pretrained(folder / "model")
    for name, ranks in (("low", {}), ("high", {"v_proj": 9})):
        lora = peft.LoraConfig(r=2, rank_pattern=ranks, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(model, lora)
        adapted.save_pretrained(folder / name)
        model = adapted.unload()
        vars(model).pop("peft_config", None)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def alone_with_peft(text, adapter):
    model = transformers.LlamaForCausalLM.from_pretrained("model")
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    tokens = torch.tensor([[WORDS.index(word) for word in text.split()]])
    new = model.generate(input_ids=tokens, max_new_tokens=8, do_sample=False)[0, tokens.shape[1] :]
    return " ".join(WORDS[token] for token in new if token != 0)


@pytest.mark.parametrize(
    ("flags", "form"), [([], "<start> user {} bot"), (["--no-chat-template"], "<start> {}")]
)
def test_each_prompt_gets_the_greedy_text_that_peft_gives_it_alone(capsys, flags, form):
    prompts = [word for prompt in PROMPTS for word in ("--prompt", *filter(None, prompt))]
    cli.main(["generate", "--model", "model", *prompts, "--max-new-tokens", "8", *flags])
    printed = capsys.readouterr().out
    answers = [alone_with_peft(form.format(text), adapter) for text, adapter in PROMPTS]
    assert answers != [alone_with_peft(form.format(text), None) for text, _ in PROMPTS]
    assert flags or len({len(answer.split()) for answer in answers}) > 1, "some must end early"
    assert printed == "\n".join(
        f"[{adapter or 'no adapter'}] {text}\n{answer}\n"
        for (text, adapter), answer in zip(PROMPTS, answers, strict=True)
    )


def test_no_adapter_at_all(capsys):
    cli.main(["generate", "--model", "model", "--prompt", "a", "--max-new-tokens", "8"])
    assert capsys.readouterr().out == f"[no adapter] a\n{alone_with_peft('<start> user a bot', None)}\n"


def refusal(flags, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["generate", *flags.split()])
    message = stopped.value.code
    (line,) = (message if isinstance(message, str) else capsys.readouterr().err).splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model model", "required: --prompt"),
        ("--model model --prompt a b c", "a text in quotes and at most one adapter"),
        ("--model model --prompt a --max-new-tokens 0", "from 1 up, got '0'"),
        ("--model model --prompt a ./missing", "missing is not a folder"),
        ("--model model --prompt a model", "model has no adapter_config.json"),
        ("--model . --prompt a", "cannot load the tokenizer of ."),
        ("--model model --prompt a --max-new-tokens 29", "4 tokens and --max-new-tokens 29 exceed"),
    ],
)
def test_bad_input_is_refused_in_one_line(capsys, flags, message):
    assert message in refusal(flags, capsys)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("chat_template.jinja", "{% if %}", "cannot encode the prompts"),
        ("model.safetensors", "text", "cannot load the weights"),
        ("generation_config.json", '{"bad_words_ids": [[99]]}', "cannot run"),
    ],
)
def test_a_damaged_model_is_refused_in_one_line(capsys, tmp_path, file, text, message):
    shutil.copytree("model", tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(text)
    assert message in refusal(f"--model {tmp_path} --prompt a --max-new-tokens 2", capsys)


def test_code_in_a_models_folder_is_not_run(capsys, tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}}'
    )
    transformers.AutoTokenizer.from_pretrained("model").save_pretrained(tmp_path)
    assert "custom code" in refusal(f"--model {tmp_path} --prompt a", capsys)


def test_without_transformers_the_extra_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "lora-ops[hf]" in refusal("--model model --prompt a", capsys)
