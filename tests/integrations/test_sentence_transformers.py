"""sentence-transformers' models, against their own `load_adapter` on each input alone."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lora_ops
from tests.integrations.words import tokenizer
from tests.pool.models import save_adapter, tiny

library = pytest.importorskip("sentence_transformers")

# Out of order by length, with ties, and with one text under several adapters.
TEXTS = ["5", "6 7 8 9", "5", "10 11", "6 7 8 9 3 4", "5", "12 13"]
NAMES = ["a", "b", None, "a", None, "b", "b"]
KINDS = {"SentenceTransformer": "bert", "CrossEncoder": "bert", "SparseEncoder": "bert_mlm"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    for kind, family in KINDS.items():
        base = tiny(family, num_labels=1, num_hidden_layers=1)
        base = base.bert if kind == "SentenceTransformer" else base
        base.save_pretrained(folder / kind)
        tokenizer().save_pretrained(folder / kind)
        for name in "ab":
            fields = dict(task_type="SEQ_CLS") if kind == "CrossEncoder" else {}  # It saves its head too.
            fields["target_modules"] = ["query", "value", "output.dense"]
            save_adapter(base, folder / f"{kind}-{name}", **fields)
    return folder


def model_of(folder, kind="SentenceTransformer"):
    return getattr(library, kind)(str(folder / kind), device="cpu")


def pool_of(owner, folder, kind="SentenceTransformer"):
    pool = lora_ops.attach(owner, 2, 8)
    for name in "ab":
        pool.load(name, folder / f"{kind}-{name}")
    return pool


def alone(folder, kind, call):
    results = {}
    for name in ("a", "b", None):
        model = model_of(folder, kind)
        if name:
            model.load_adapter(str(folder / f"{kind}-{name}"))
        results[name] = call(model)
    assert (results["a"] - results["b"]).abs().max() > 1e-3
    return torch.stack([results[name][place] for place, name in enumerate(NAMES)])


@pytest.fixture(scope="module")
def expected(folder):
    return alone(folder, "SentenceTransformer", lambda model: model.encode(TEXTS, convert_to_tensor=True))


def check(embeddings, expected):
    torch.testing.assert_close(torch.as_tensor(embeddings), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("is_inner", [False, True])
def test_each_text_gets_its_adapter_at_any_batch_size(folder, expected, is_inner):
    model = model_of(folder)
    pool = pool_of(model[0].auto_model if is_inner else model, folder)
    with pool.use(NAMES):
        for batch_size in (1, 3, 32):
            check(model.encode(TEXTS, batch_size=batch_size), expected)
        check(model.encode_query(np.array(TEXTS)), expected)
        check(model.encode(inputs=tuple(TEXTS)), expected)
    check(model.encode(TEXTS, None, None, 2, adapter_names=[name and {name: 1} for name in NAMES]), expected)
    with pool.use(["a"]):
        check(model.encode(TEXTS[0]), expected[0])
    with pool.use("b"):
        check(model.encode(TEXTS[-2:]), expected[-2:])
    copied, copied_pool = copy.deepcopy((model, pool))
    pool.detach()
    check(model.encode(TEXTS[2]), expected[2])
    with copied_pool.use(NAMES):
        check(copied.encode(TEXTS), expected)


def test_the_order_for_unpadded_batches_is_followed_too(folder, expected, monkeypatch):
    pool = pool_of(model := model_of(folder), folder)
    monkeypatch.setattr(model, "_can_flatten_inputs", lambda: True)
    with pool.use(NAMES):
        check(model.encode(TEXTS, batch_size=4), expected)


def test_threads_keep_their_own_orders(folder, expected):
    pool = pool_of(model := model_of(folder), folder)

    def encode(shift):
        with pool.use(NAMES[shift:] + NAMES[:shift]):
            check(model.encode(TEXTS[shift:] + TEXTS[:shift], batch_size=2), expected.roll(-shift, 0))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(encode, range(len(TEXTS))))


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("CrossEncoder", lambda model: model.predict([["3", text] for text in TEXTS], batch_size=3)),
        ("SparseEncoder", lambda model: model.encode(TEXTS, batch_size=3).to_dense()),
    ],
)
def test_rerankers_and_sparse_encoders(folder, kind, call):
    pool = pool_of(model := model_of(folder, kind), folder, kind)
    with pool.use(NAMES):
        check(call(model), alone(folder, kind, lambda reference: torch.as_tensor(call(reference))))


@pytest.mark.filterwarnings("error:attach left out")
def test_a_dense_layer_after_the_pooling(folder):
    model = model_of(folder).append(library.sentence_transformer.modules.Dense(32, 8))
    pool = lora_ops.attach(model, 2, 8)
    for name in "ab":
        pool.create(name, config=dict(r=4, target_modules=["linear"], init_lora_weights=False))
    singles = [pool.use(name)(model.encode)(text) for name, text in zip(NAMES, TEXTS, strict=True)]
    assert not np.allclose(singles[0], singles[2])
    with pool.use(NAMES):
        check(model.encode(TEXTS, batch_size=4), torch.tensor(np.stack(singles)))


def test_rank_takes_an_entry_for_each_document(folder):
    pool_of(model := model_of(folder, "CrossEncoder"), folder, "CrossEncoder")
    scores = model.predict([["3", text] for text in TEXTS], adapter_names=NAMES)
    ranked = sorted(
        model.rank("3", TEXTS, batch_size=2, adapter_names=NAMES), key=lambda hit: hit["corpus_id"]
    )
    check([hit["score"] for hit in ranked], torch.tensor(scores))


def test_a_subclass_is_served_if_it_passes_its_inputs_on_and_refused_if_it_may_reorder_them(folder, expected):
    pool = pool_of(model := model_of(folder), folder)

    class Passing(library.SentenceTransformer):
        def encode(self, inputs, **options):
            return super().encode(inputs, batch_size=2, **options)

    class Reversing(library.SentenceTransformer):
        def encode(self, inputs):
            return super().encode(inputs[::-1])[::-1].copy()

    class Batching(library.SentenceTransformer):
        def encode(self, texts):
            return self(self.preprocess(sorted(texts)))

    model.__class__ = Passing
    check(model.encode(TEXTS, adapter_names=NAMES), expected)
    for model.__class__ in (Batching, Reversing):
        with pool.use(NAMES), pytest.raises(RuntimeError, match="cannot follow how"):
            model.encode(TEXTS)
    check(model.encode(TEXTS[-2:], adapter_names=NAMES[-2:]), expected[-2:])


def test_an_encode_from_before_attach_is_refused_and_a_loop_of_ones_own_is_not(folder, expected):
    pool = pool_of(model := model_of(folder), folder)
    early = library.SentenceTransformer.encode.__wrapped__.__get__(model)
    with pool.use("b"):
        check(early(TEXTS[-2:]), expected[-2:])
    with pool.use(NAMES), torch.no_grad():
        check(model(model.preprocess(TEXTS))["sentence_embedding"], expected)
        with pytest.raises(RuntimeError, match="before attach"):
            early(TEXTS)


def test_what_cannot_be_followed_is_refused(folder, monkeypatch):
    pool = pool_of(model := model_of(folder), folder)
    with pool.use(["a", "b"]):
        with pytest.raises(ValueError, match="2 names, but encode got 7 inputs"):
            model.encode(TEXTS, batch_size=2)
        with pytest.raises(ValueError, match="2 names, but encode got 1 inputs"):
            model.encode("5")
        monkeypatch.setattr(model, "preprocess", model[0].preprocess)
        with pytest.raises(RuntimeError, match="cannot follow how"):
            model.encode(TEXTS[:2])
    with pool.use("a"), pytest.raises(ValueError, match="other processes"):
        model.encode(TEXTS, device=["cpu", "cpu"])
