"""A mixed batch against PEFT, on a tiny model of each causal architecture. `-m sweep` runs them all."""

import copy
from contextlib import nullcontext

import pytest
import torch

import lora_ops
from tests.pool import architectures
from tests.pool.models import names_of, pooled, random_peft_model, tokens

pytestmark = pytest.mark.filterwarnings("ignore")

MOST_USED = [
    "bloom", "deepseek_v3", "falcon", "gemma2", "gemma3_text", "gemma4_text", "glm4_moe", "gpt2", "gpt_neox",
    "gpt_oss", "llama", "llama4_text", "mistral", "mixtral", "opt", "phi3", "qwen2", "qwen3", "qwen3_5_text",
    "qwen3_moe",
]  # fmt: skip
# They have each had a fault of their own.
ODD = ["deepseek_v4", "ergo", "ernie4_5_moe", "falcon_mamba", "jamba", "openai-gpt", "xlnet"]
# They put time first, so a batch may have only one adapter.
UNMIXED = ["xlnet"]
KINDS = [
    pytest.param(
        kind, marks=() if kind in MOST_USED else pytest.mark.slow if kind in ODD else pytest.mark.sweep
    )
    for kind in architectures.ALL
]


@torch.no_grad()
def logits(model, ids):
    return model(input_ids=ids, use_cache=False).logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4 * max(1, float(expected.abs().max())), rtol=0)


def called_linear_layers(base, ids):
    """The paths of those that run, outside any experts."""
    paths = {module: path for path, module in base.named_modules() if "experts" not in path.split(".")}
    called = {}

    def note(module, _):
        if (
            type(module).__name__ in ("Conv1D", "FalconLinear")
            or type(module).forward is torch.nn.Linear.forward
        ):
            called[paths.get(module)] = None

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        logits(base, ids)
    left_out = {None, paths.get(base.get_output_embeddings())}
    return [
        path
        for path in called
        if path not in left_out and not path.endswith(("mixer.out_proj", "mamba.out_proj"))
    ]


def adapters_of(base, ids):
    """The fields of two configs without experts, and if the model has any, of two with."""
    linear = called_linear_layers(base, ids)
    cases = [dict(target_modules=linear), dict(target_modules=linear[:2], r=2)]
    weights = [
        path for path, parameter in base.named_parameters() if parameter.dim() == 3 and ".experts." in path
    ]
    if weights and base.config.model_type != "jetmoe":  # whose experts are refused
        routers = [
            path for path, _ in base.named_parameters() if path.endswith((".gate.weight", ".router.weight"))
        ]
        cases += [
            dict(target_modules=linear[:1], target_parameters=chosen)
            for chosen in (weights, weights[-1:] + routers)
        ]
    return cases


@pytest.fixture(scope="module", params=KINDS)
def base(request):
    try:
        return architectures.tiny_causal(request.param)
    except architectures.NotBuilt as error:
        if request.param in MOST_USED + ODD:
            raise
        pytest.skip(str(error))


def refused_if_unmixed(base):
    is_refused = base.config.model_type in UNMIXED
    return pytest.raises(ValueError, match="Use one name for the whole") if is_refused else nullcontext()


def test_a_mixed_batch_matches_peft(base, tmp_path):
    """The references are the models that saved the files, since PEFT loads some back wrongly."""
    torch.manual_seed(0)
    ids = tokens(5, 7).clamp(min=3)
    try:
        references = [random_peft_model(base, **fields).eval() for fields in adapters_of(base, ids)]
        ids = ids[: len(references) + 1]
        expected = torch.stack([logits(model, ids)[row] for row, model in enumerate([base, *references])])
    except Exception as error:
        if base.config.model_type in MOST_USED + ODD:
            raise
        pytest.skip(f"PEFT cannot adapt it: {error!r:.200}")
    assert (expected - logits(base, ids))[1].abs().max() > 1e-3
    folders = [tmp_path / str(number) for number in range(len(references))]
    for reference, folder in zip(references, folders, strict=True):
        reference.save_pretrained(folder)
    model, pool = pooled(base, folders)
    with pool.use([None, *names_of(folders)]), refused_if_unmixed(base):
        assert_close(logits(model, ids), expected)


def test_a_default_adapter_runs_beside_the_base(base):
    """Each row also gets what it would with one name for the whole batch."""
    torch.manual_seed(0)
    ids, model = tokens(2, 2 if base.config.model_type in UNMIXED else 7).clamp(min=3), copy.deepcopy(base)
    pool, bare = lora_ops.attach(model, 1, 4), logits(base, ids)
    pool.create("a", rank=4)
    with pool.use("a"):
        assert_close(logits(model, ids), bare)
    for parameter in pool.parameters("a"):
        torch.nn.init.normal_(parameter, std=0.05)
    with pool.use("a"):
        alone = logits(model, ids)
    with pool.use([None, "a"]), refused_if_unmixed(base):
        assert_close(logits(model, ids), torch.stack([bare[0], alone[1]]))
