"""In the batch-invariant mode, a row's bits do not depend on the pool's other adapters."""

import pytest
import torch
from torch import nn

import lora_ops
from tests.support.back_ends import TRITON_BACK_ENDS, batch_invariance, running_on


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.flat, self.head = nn.Linear(200, 200), nn.Linear(200, 200), nn.Linear(200, 16)

    def forward(self, x):
        return self.head(self.flat(self.up(x).flatten(0, 1)).view(x.shape))


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
def test_rows_keep_their_bits_whatever_is_loaded_or_beside_them(back_end):
    with running_on(back_end) as device, batch_invariance():
        model, x = Network().to(device).requires_grad_(False), torch.randn(3, 2, 200, device=device)
        pool = lora_ops.attach(model, 2, 16)
        bare = model(x[:1])
        pool.create("a", 4, targets=["up", "head"])
        for parameter in pool.parameters("a"):
            nn.init.normal_(parameter)
        with torch.no_grad():
            alone = model(x[1:2], adapter_names=["a"])
        pool.create("b", 4, targets=["up"], modules_to_save=["head"])
        for parameter in pool.parameters("b"):
            nn.init.zeros_(parameter)
        mixed = model(x, adapter_names=[None, "a", "b"])
    assert torch.equal(mixed, torch.cat([bare, alone, torch.zeros_like(bare)]))
    assert not torch.equal(bare, alone)


@pytest.mark.parametrize("back_end", TRITON_BACK_ENDS)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_dropout_is_refused_only_in_the_calls_that_have_it(back_end, is_compiled):
    with running_on(back_end) as device, batch_invariance():
        model = nn.Sequential(nn.Linear(32, 32)).to(device).requires_grad_(False)
        pool, x = lora_ops.attach(model, 2, 16), torch.randn(2, 3, 32, device=device)
        run = torch.compile(model, backend="aot_eager") if is_compiled else model
        pool.create("a", 4)
        pool.create("noisy", 4, dropout=0.1)
        for parameter in pool.parameters("a"):
            nn.init.normal_(parameter)
        expected = model.eval()(x, adapter_names=["a", "noisy"])
        model.train()
        assert torch.equal(run(x, adapter_names=["a", None]), expected)
        for entry in ("noisy", {"a": 1, "noisy": 0.5}):
            with pytest.raises(ValueError, match="the dropout that 'noisy' has"):
                run(x, adapter_names=["a", entry])
        pool.unload("noisy")
        with pool.use(["a", None]):
            assert torch.equal(run(x), expected)
            pool.load("a", pool.state_dict("a"), config={**pool.config("a"), "lora_dropout": 0.1})
            with pytest.raises(ValueError, match="the dropout that 'a' has"):
                run(x)
