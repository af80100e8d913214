"""What CUDA graphs need of the plugin for SGLang, and its entry point. `.ci/sglang` runs these."""

import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang on a CPU: run .ci/sglang", allow_module_level=True)

from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from sglang.srt.lora.backend.torch_backend import TorchNativeLoRABackend
from sglang.srt.lora.backend.triton_backend import TritonLoRABackend
from sglang.srt.lora.backend.triton_v2_backend import TritonV2LoRABackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode

import lora_ops
from lora_ops import reference
from lora_ops.integrations.engine.check import Unsupported
from lora_ops.integrations.sglang import plugin
from lora_ops.integrations.sglang.steps import Steps

RANKS, SCALINGS = [0, 4, 8], [0, 0.5, 2.0]


def _prepare(backend, slots, lengths=None, decode_graph=False, prefill_graph=False):
    """Starts a step as SGLang's manager does. Slot 0 is that of the requests with no adapter."""
    mode = ForwardMode.DECODE if lengths is None else ForwardMode.EXTEND
    lengths = dict(extend_seq_lens=torch.tensor(lengths or []), extend_seq_lens_cpu=lengths)
    batch = SimpleNamespace(forward_mode=mode, batch_size=len(slots), **lengths)
    backend.prepare_lora_batch(
        batch, slots, RANKS, SCALINGS, decode_graph, use_prefill_cuda_graph=prefill_graph
    )


@pytest.mark.parametrize("lengths", [None, [2, 1, 3]], ids=["decode", "prefill"])
def test_a_call_captured_with_no_adapter_follows_later_batches(lengths):
    backend, x, weight = mock.Mock(), torch.randn(8, 16), torch.randn(24, 16)
    a, b, captured = [torch.randn(3, 8, 16)], [torch.randn(3, 24, 8)], []
    Steps(backend, 3, torch.device("cpu")).attach()
    backend.init_decode_cuda_graph_batch_info(max_bs_in_cuda_graph=8, num_tokens_per_req=1)
    backend.init_prefill_cuda_graph_batch_info(max_num_tokens=8)
    graph = dict(decode_graph=lengths is None, prefill_graph=lengths is not None)

    def capture(x, _, batch):
        """Keeps the tensors, as a graph keeps their addresses."""
        captured.extend([lora_ops.Adapters(a, b, batch.scaling, batch.ranks), batch.tokens.routing])

    _prepare(backend, [0] * 8, lengths and [1] * 8, **graph)
    backend.forward_with_base(SimpleNamespace(lora_ops_call=capture, lora_a=a[0]), x, None)
    for slots in ([2, 0, 1], [1, 1, 2]):
        _prepare(backend, [2] * 30)  # a step outside the graphs comes between
        _prepare(backend, slots, lengths, **graph)
        by_row = torch.tensor([slot or -1 for slot in slots]).repeat_interleave(torch.tensor(lengths or 1))
        by_row = torch.cat([by_row, torch.full((8 - len(by_row),), -1)])
        adapters = lora_ops.Adapters(a, b, torch.tensor(SCALINGS), torch.tensor(RANKS))
        expected = reference.linear(x, weight, adapters, by_row).float()
        torch.testing.assert_close(lora_ops.linear(x, weight, *captured), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "kind", [ChunkedSgmvLoRABackend, TorchNativeLoRABackend, TritonLoRABackend, TritonV2LoRABackend]
)
@pytest.mark.parametrize(
    "method", ["prepare_lora_batch", "init_decode_cuda_graph_batch_info", "forward_with_base"]
)
def test_a_new_parameter_of_the_back_end_is_noticed_before_a_step_passes_it(kind, method, monkeypatch):
    steps = Steps(kind.__new__(kind), 3, torch.device("cpu"))
    steps.require_known_methods()
    monkeypatch.setattr(kind, method, lambda self, strengths=None: None)
    with pytest.raises(Unsupported, match=f"{method} has a new parameter, strengths"):
        steps.require_known_methods()


def test_a_release_without_the_hook_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("LORA_OPS_SGLANG", "1")
    monkeypatch.setattr(plugin, "_HOOKED", "sglang.srt.lora.no_such_module.LoRAManager.init_state")
    plugin.register()
    assert caplog.messages[-1].startswith("lora-ops: every layer is left to SGLang (AttributeError")
