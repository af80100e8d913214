"""A call runs with its adapters' parameters as they are when it begins, and a training run names some."""

import pytest
import torch
import transformers

import lora_ops
from tests.pool.models import logits, tokens

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")


def in_place(model, parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter.mul_(2)


def through_data(model, parameters):
    for parameter in parameters:
        parameter.data.mul_(2)


def by_state_dict(model, parameters):
    doubled = {key: 2 * value for key, value in model.state_dict().items() if key.startswith("lora_adapters")}
    model.load_state_dict(doubled, strict=False)


@pytest.mark.parametrize("write", [in_place, through_data, by_state_dict])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_parameters_that_are_written_inside_a_block(model, pool, write, has_gradients):
    parameters = pool.parameters("sql")
    pool.register_parameters()
    with pool.use("sql"), torch.set_grad_enabled(has_gradients):
        before = model(tokens(2)).logits
        write(model, parameters)
        inside = model(tokens(2)).logits
    with pool.use("sql"):
        torch.testing.assert_close(inside, logits(model, tokens(2)))
    assert not torch.allclose(before, inside)


@pytest.mark.parametrize("case", ["checkpointing", "unfrozen base"])
def test_a_run_that_names_no_adapter_is_refused(model, case, tmp_path):
    pool = lora_ops.attach(model.requires_grad_(case == "unfrozen base"), 1, 4)
    pool.create("a", 4)
    pool.register_parameters()
    args = transformers.TrainingArguments(
        tmp_path, use_cpu=True, max_steps=1, report_to=[], gradient_checkpointing=case == "checkpointing"
    )
    data = [{"input_ids": row, "labels": row} for row in tokens(2)]
    with pytest.raises(RuntimeError, match="this forward pass named none"):
        transformers.Trainer(model=model, args=args, train_dataset=data).train()


def test_the_base_can_be_trained_when_it_is_named(model, pool):
    pool.parameters("sql")
    with pool.use(None):
        model.train()(tokens(1), labels=tokens(1)).loss.backward()
    assert model.lm_head.weight.grad.any()
