"""`adapter_names`, a choice for each token, and packed rows."""

import peft
import pytest
import torch
import transformers
from torch import nn

import lora_ops
from tests.pool.models import (
    logits,
    names_of,
    peft_logits,
    pooled,
    save_adapters,
    tiny,
    tokens,
    with_peft,
)
from tests.pool.training.test_gradients import frozen, taken_gradients

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:`gradient_checkpointing_enable`")

LENGTHS = [3, 1, 4, 2]


def packed(lengths=LENGTHS):
    """The sequences, and the one row that transformers packs them into."""
    sequences = tokens(1, sum(lengths))[0].split(lengths)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in sequences])
    return sequences, {**batch, "use_cache": False}


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_pefts_mixed_batch_code_runs_unchanged(model, base, pool, sql, chat):
    theirs = peft.PeftModel.from_pretrained(with_peft(base, None), sql, adapter_name="sql")
    theirs.load_adapter(chat, "chat")
    call = {"input_ids": tokens(3), "adapter_names": ["chat", "__base__", "sql"]}
    with pool.use("sql"):
        close(model(**call).logits, theirs(**call).logits)
        for options in ({}, {"num_beams": 2}):
            ours, wanted = (
                runner.generate(**call, max_new_tokens=3, **options) for runner in (model, theirs)
            )
            assert torch.equal(ours, wanted)
        close(model(tokens(1)).logits, peft_logits(base, [sql], tokens(1)))
    close(model(tokens(2), adapter_names=[None, "sql"]).logits, peft_logits(base, [None, sql], tokens(2)))


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("sql", TypeError, "adapter_names must be a list"),
        (["sql", "nope"], ValueError, "no adapter is named 'nope'"),
        (["sql"], ValueError, "1 names, but .* a batch of 2"),
    ],
)
def test_bad_adapter_names_leave_nothing_behind(model, base, pool, names, error, message):
    for call in (model, model.generate):
        with pytest.raises(error, match=message):
            call(tokens(2), adapter_names=names)
    close(logits(model, tokens(3)), logits(base, tokens(3)))
    pool.detach()


def test_each_token_gets_its_adapter(model, base, pool, sql, chat):
    """The reference changes adapters between the chunks of one cache."""
    ids, index = tokens(2, 6), torch.tensor([[-1, -1, 0, 0, 1, 1], [1, 1, -1, -1, 0, 0]])
    references = [with_peft(base, folder) for folder in (sql, chat, None)]
    expected = []
    for row, chosen in zip(ids, index, strict=True):
        cache = transformers.DynamicCache()
        for chunk, number in zip(row.split(2), chosen[::2], strict=True):
            expected.append(references[number](chunk[None], past_key_values=cache).logits)
    whole = torch.cat(expected, 1).view(2, 6, -1)
    with pool.use(["sql", "chat"], index=index):
        close(model(ids).logits, whole)


@pytest.mark.parametrize(
    ("family", "cases"),
    [
        (
            "llama",
            [
                dict(target_modules=["embed_tokens", "v_proj", "lm_head"], use_dora=True),
                dict(modules_to_save=["norm", "lm_head"], trainable_token_indices=list(range(40))),
            ],
        ),
        ("qwen3_moe", [dict(target_modules="all-linear"), dict(modules_to_save=["q_norm"])]),
        ("gpt2", [dict(target_modules=["wpe", "c_attn"], bias="all"), dict(target_modules=["c_fc"])]),
    ],
)
def test_packed_sequences_get_what_they_get_alone(tmp_path, family, cases):
    base, (sequences, batch) = tiny(family), packed()
    adapters = save_adapters(base, tmp_path, *cases)
    model, pool = pooled(base, adapters)
    folders = [adapters[0], adapters[1], None, adapters[1]]
    alone = [
        logits(with_peft(base, folder), ids[None]) for folder, ids in zip(folders, sequences, strict=True)
    ]
    expected, names = torch.cat(alone, 1), names_of(folders)
    close(model(**batch, adapter_names=names).logits, expected)
    del batch["labels"]
    index = torch.arange(4).repeat_interleave(torch.tensor(LENGTHS))[None]
    for arguments in ({}, {"index": index}):
        with pool.use(names, **arguments):
            close(model(**batch).logits, expected)
            close(model(**batch, logits_to_keep=3).logits, expected[:, -3:])
            close(model(**batch, logits_to_keep=torch.tensor([3, 0])).logits, expected[:, [3, 0]])


def test_several_packed_rows(model, base, pool, sql, chat):
    ids, positions = tokens(2, 4), torch.tensor([[0, 1, 0, 1], [2, 3, 4, 5]])
    call = {"position_ids": positions, "use_cache": False}
    came = model(ids, **call, adapter_names=["sql", "chat", "sql"]).logits
    close(came[0], peft_logits(base, [sql, chat], ids[0].view(2, 2)).flatten(0, 1))
    close(came[1:], peft_logits(base, [sql], ids[1:]))
    by_row = model(ids, **call, adapter_names=["chat", None]).logits
    close(by_row[0], peft_logits(base, [chat, chat], ids[0].view(2, 2)).flatten(0, 1))
    with pytest.raises(ValueError, match="4 names, but position_ids shows 3 packed sequences"):
        model(ids, **call, adapter_names=["sql"] * 4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_packed_gradients_under_checkpointing(reentrant):
    model, (sequences, batch) = frozen(num_hidden_layers=1), packed()
    pool, names = lora_ops.attach(model, 2, 4), ["a", "b", None, "a"]
    for name in "ab":
        pool.create(name, 2)
    parameters = [nn.init.normal_(tensor, std=0.05) for name in "ab" for tensor in pool.parameters(name)]
    for name, ids in zip(names, sequences, strict=True):
        model(ids[None], adapter_names=[name]).logits.square().sum().backward()
    expected = taken_gradients(parameters)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**batch, adapter_names=names).logits.square().sum().backward()
    torch.testing.assert_close(taken_gradients(parameters), expected, atol=1e-3, rtol=1e-4)


def test_an_index_on_a_plain_module():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 3, 8)
    index, plain, pool = torch.tensor([[0, -1, 0], [-1, -1, 0]]), model(x), lora_ops.attach(model, 1, 8)
    pool.load("a", {f"base_model.model.0.lora_{matrix}.weight": torch.eye(8) for matrix in "AB"}, config={})
    with pool.use("a", index=index):
        close(model(x), plain + x * (index == 0)[..., None])


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        ([[0]], TypeError, "index must be a tensor"),
        (torch.zeros(2, 5), TypeError, "must hold integers"),
        (torch.zeros(10, dtype=torch.int64), ValueError, r"must be \[batch, tokens\]"),
        (torch.full((2, 5), 2), ValueError, "from -1 to 1, for 2 names, got 2"),
        (torch.full((2, 5), -100), ValueError, "got -100"),
        (torch.eye(2, 4, dtype=torch.int32), ValueError, r"index is \[2, 4\], but the rows of .*\[2, 5\]"),
        (torch.zeros(2, 4, dtype=torch.int32), ValueError, r"index is \[2, 4\]"),
    ],
)
def test_a_bad_index(model, pool, index, error, message):
    with pytest.raises(error, match=message), pool.use(["sql", "chat"], index=index):
        model(tokens(2))


def test_what_an_index_cannot_describe_is_refused(model, pool):
    index, both = torch.eye(2, 5, dtype=torch.int64), tiny("t5")
    with pool.use(["sql", "chat"], index=index), pytest.raises(ValueError, match="generate cannot follow"):
        model.generate(tokens(2), max_new_tokens=1)
    other = lora_ops.attach(both, 1, 4, ["q"])
    other.create("a", 2)
    with other.use(["a", None], index=index), pytest.raises(ValueError, match="one sequence of tokens"):
        both(tokens(2), decoder_input_ids=tokens(2))
