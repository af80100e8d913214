"""The tokens that `chat_template_path` adds are trained and saved, as by TRL with PEFT."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl

import lora_ops
from lora_ops.integrations.transformers import AdapterTrainerMixin
from lora_ops.integrations.trl import RewardTrainer, SFTTrainer
from tests.integrations.preferences import COMMON, scorer
from tests.integrations.test_trl import tokenizer
from tests.integrations.training import arguments, base_model, pooled
from tests.pool.models import VOCABULARY, logits, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore::FutureWarning")

PLAIN = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
TEMPLATE = "{% for turn in messages %}<turn> {{ turn.content }} <done> {% endfor %}"


def template(folder, extra=0):
    source = tokenizer()
    source.add_tokens(["<turn>", *(f"<spare {number}>" for number in range(extra))], special_tokens=True)
    source.add_special_tokens({"eos_token": "<done>"})
    source.chat_template = TEMPLATE
    source.save_pretrained(folder / "template")
    return str(folder / "template")


def chats(names, columns=("messages",)):
    def chat(number):
        return [
            {"role": "user", "content": f"{number + 3} 9"},
            {"role": "assistant", "content": f"{number + 30}"},
        ]

    rows = [
        {column: chat(number + 7 * place) for place, column in enumerate(columns)} | {"adapter": name}
        for number, name in enumerate(names)
    ]
    return datasets.Dataset.from_list(rows)


def trainer_of(kind, model, folder, data, extra=0, **options):
    config = trl.RewardConfig if issubclass(kind, trl.RewardTrainer) else trl.SFTConfig
    size = {"per_device_train_batch_size": len(data), "gradient_accumulation_steps": 1, "num_train_epochs": 3}
    args = arguments(
        folder, config, chat_template_path=template(folder, extra), learning_rate=1e-2, **size, **COMMON
    )
    torch.manual_seed(1)
    return kind(model, args=args, train_dataset=data, processing_class=tokenizer(), **options)


@pytest.mark.parametrize("kind", [SFTTrainer, RewardTrainer])
def test_new_tokens_end_where_trl_and_peft_end(tmp_path, kind):
    is_sft = kind is SFTTrainer
    base, fields = (base_model(), PLAIN) if is_sft else (scorer(), PLAIN | {"task_type": "SEQ_CLS"})
    data = chats("aabb", ["messages"] if is_sft else ["chosen", "rejected"])
    model, pool = pooled(base, dict.fromkeys("ab", fields))
    ours = trainer_of(kind, model, tmp_path, data, pool=pool)
    options = {"peft_config": peft.LoraConfig(**fields)}
    theirs = trainer_of(getattr(trl, kind.__name__), copy.deepcopy(base), tmp_path, data.take(2), **options)
    start = pool.state_dict("a")
    peft.set_peft_model_state_dict(theirs.model, dict(start))
    ours.train()
    theirs.train()
    expected = peft.get_peft_model_state_dict(theirs.model, save_embedding_layers=False)
    torch.testing.assert_close(pool.state_dict("a"), expected, atol=1e-4, rtol=0)
    assert all((expected[key] - tensor).abs().max() > 1e-3 for key, tensor in start.items())


@pytest.mark.parametrize(
    ("is_tied", "saved"), [(True, None), (False, ["embed_tokens", "lm_head"])], ids=["tied", "copied"]
)
def test_what_is_saved_needs_none_of_the_bases_random_rows(tmp_path, is_tied, saved):
    base = base_model(tie_word_embeddings=is_tied)
    model, pool = pooled(base, {"a": PLAIN | {"modules_to_save": saved}})
    trainer = trainer_of(SFTTrainer, model, tmp_path, chats("aa"), pool=pool)
    trainer.train()
    trainer.save_model()
    base.resize_token_embeddings(
        len(transformers.AutoTokenizer.from_pretrained(tmp_path)), mean_resizing=False
    )
    ids = torch.tensor([[VOCABULARY, 5, VOCABULARY + 1]])
    with pool.use("a"):
        torch.testing.assert_close(logits(with_peft(base, tmp_path / "a"), ids), logits(model, ids))


@pytest.mark.parametrize(
    ("kind", "fields", "extra", "message"),
    [
        (SFTTrainer, {"target_modules": ["lm_head"]}, 0, "resizes lm_head, in which 'a' has LoRA"),
        (SFTTrainer, {"modules_to_save": ["lm_head"]}, 0, "change the tied lm_head too"),
        (SFTTrainer, {}, 300, "the limit is 256: give the adapters modules_to_save"),
        (type("Mine", (AdapterTrainerMixin, trl.SFTTrainer), {}), {}, 0, "no adapter would train or save"),
    ],
)
def test_new_tokens_that_would_not_be_trained_are_refused(tmp_path, kind, fields, extra, message):
    model, pool = pooled(base_model(tie_word_embeddings=True), {"a": PLAIN | fields})
    start = pool.state_dict("a")
    with pytest.raises(ValueError, match=message):
        trainer_of(kind, model, tmp_path, chats("aa"), extra, pool=pool)
    torch.testing.assert_close(pool.state_dict("a"), start, atol=0, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_saved_adapter_keeps_its_trained_tokens_under_the_same_template(tmp_path, is_tied):
    base = base_model(tie_word_embeddings=is_tied)
    model, pool = pooled(base, {"a": PLAIN})
    trainer = trainer_of(SFTTrainer, model, tmp_path, chats("aa"), pool=pool)
    trainer.train()
    trainer.save_model()
    base.resize_token_embeddings(len(trainer.processing_class))
    later = lora_ops.attach(base, 1, 4)
    later.load("a", tmp_path / "a")
    trainer_of(SFTTrainer, base, tmp_path, chats("aa"), pool=later)
    torch.testing.assert_close(later.state_dict("a"), pool.state_dict("a"), atol=0, rtol=0)


def test_an_adapter_that_is_created_after_the_trainer_is_refused(tmp_path):
    model, pool = pooled(base_model(), {"a": PLAIN})
    trainer = trainer_of(SFTTrainer, model, tmp_path, chats("aa"), pool=pool)
    pool.create("b", config=PLAIN)
    with pytest.raises(ValueError, match="'b' would not train or save the new tokens"):
        trainer.train()
