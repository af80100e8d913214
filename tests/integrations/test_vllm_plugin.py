"""The entry point, with a stand-in for vLLM."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from lora_ops.integrations import vllm as ours
from lora_ops.integrations.vllm import layers, plugin


@pytest.fixture
def vllm(monkeypatch):
    class WorkerBase:
        def __init__(self, lora_config="adapters"):
            self.vllm_config = SimpleNamespace(lora_config=lora_config)

    vllm = SimpleNamespace(envs=SimpleNamespace(environment_variables={}), WorkerBase=WorkerBase)
    for name in ("vllm", "vllm.v1.worker.worker_base"):
        monkeypatch.setitem(sys.modules, name, vllm)
    monkeypatch.setenv("LORA_OPS_VLLM", "1")
    plugin._hook_workers.cache_clear()
    return vllm


@pytest.fixture(autouse=True)
def takeover(monkeypatch):
    """The module that imports vLLM's layers."""
    monkeypatch.setattr(layers, "takeover", mock.Mock(), raising=False)
    return layers.takeover


@pytest.mark.parametrize("setting", ["1", "add-on"])
def test_it_hooks_a_worker_once_however_often_it_is_called(vllm, takeover, monkeypatch, setting):
    monkeypatch.setenv("LORA_OPS_VLLM", setting)
    plugin.register()
    plugin.register()
    vllm.WorkerBase(lora_config=None)
    takeover.install.assert_not_called()
    vllm.WorkerBase()
    takeover.install.assert_called_once()
    assert vllm.envs.environment_variables["LORA_OPS_VLLM"]() == setting


def test_a_vllm_whose_layers_cannot_be_imported_starts_with_one_line(vllm, takeover, caplog):
    takeover.install.side_effect = ImportError("it has moved")
    plugin.register()
    assert vllm.WorkerBase().vllm_config.lora_config == "adapters"
    assert caplog.messages == ["lora-ops: every layer is left to vLLM (ImportError: it has moved)"]


def test_a_vllm_without_the_hook_starts_with_one_line(vllm, caplog):
    del vllm.WorkerBase
    plugin.register()
    (line,) = caplog.messages
    assert line.startswith("lora-ops: every layer is left to vLLM (ImportError")


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_it_is_off_unless_asked_for(vllm, monkeypatch, setting):
    monkeypatch.delenv("LORA_OPS_VLLM")
    if setting is not None:
        monkeypatch.setenv("LORA_OPS_VLLM", setting)
    plugin.register()
    assert not vllm.envs.environment_variables


def test_another_setting_is_not_passed_over_in_silence(vllm, monkeypatch):
    monkeypatch.setenv("LORA_OPS_VLLM", "true")
    with pytest.warns(UserWarning, match="must be 0, 1 or add-on, got 'true'"):
        plugin.register()
    assert not vllm.envs.environment_variables


def test_the_public_names():
    assert ours.__all__ == ["LoRAKernelMeta", "lora_expand", "lora_shrink"]
