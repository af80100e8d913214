"""The entry point, with a stand-in for vLLM."""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest

from lora_ops.integrations import vllm as ours
from lora_ops.integrations.vllm import layers, plugin


@pytest.fixture
def vllm(monkeypatch):
    class Platform:
        @classmethod
        def get_punica_wrapper(cls):
            return "its own"

    envs, platforms = SimpleNamespace(environment_variables={}), SimpleNamespace(current_platform=Platform())
    vllm = SimpleNamespace(__version__="0.35.0+cpu", envs=envs, platforms=platforms)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setitem(sys.modules, "vllm.platforms", platforms)
    monkeypatch.setenv("LORA_OPS_VLLM", "1")
    return vllm


@pytest.fixture(autouse=True)
def takeover(monkeypatch):
    """The module that imports vLLM's layers."""
    monkeypatch.setattr(layers, "takeover", mock.Mock(), raising=False)
    return layers.takeover


@pytest.mark.parametrize("setting", ["1", "add-on"])
def test_it_redirects_the_wrapper_however_often_it_is_called(vllm, takeover, monkeypatch, setting):
    monkeypatch.setenv("LORA_OPS_VLLM", setting)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plugin.register()
        plugin.register()
    takeover.install.assert_not_called()
    assert vllm.platforms.current_platform.get_punica_wrapper() == plugin.WRAPPER
    takeover.install.assert_called_once()
    assert vllm.envs.environment_variables["LORA_OPS_VLLM"]() == setting


def test_an_untested_version_gets_a_warning_and_keeps_its_layers(vllm, takeover):
    vllm.__version__ = "0.36.0"
    with pytest.warns(
        UserWarning, match=r"0\.35\.0, and this is 0\.36\.0, so every layer stays on the add-on"
    ):
        plugin.register()
    assert vllm.platforms.current_platform.get_punica_wrapper() == plugin.WRAPPER
    takeover.install.assert_not_called()


@pytest.mark.parametrize("setting", [None, "", "0"])
def test_it_is_off_unless_asked_for(vllm, monkeypatch, setting):
    monkeypatch.delenv("LORA_OPS_VLLM")
    if setting is not None:
        monkeypatch.setenv("LORA_OPS_VLLM", setting)
    monkeypatch.setitem(sys.modules, "vllm", None)  # importing it would raise
    plugin.register()
    assert vllm.platforms.current_platform.get_punica_wrapper() == "its own"


def test_another_setting_is_not_passed_over_in_silence(vllm, monkeypatch):
    monkeypatch.setenv("LORA_OPS_VLLM", "true")
    with pytest.warns(UserWarning, match="must be 0, 1 or add-on, got 'true'"):
        plugin.register()
    assert vllm.platforms.current_platform.get_punica_wrapper() == "its own"


def test_the_public_names():
    assert ours.__all__ == ["LoRAKernelMeta", "lora_expand", "lora_shrink"]
