"""The entry point, with a stand-in for vLLM."""

import sys
import warnings
from types import SimpleNamespace

import pytest

from lora_ops.integrations import vllm as ours
from lora_ops.integrations.vllm import plugin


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


def test_it_redirects_the_wrapper_however_often_it_is_called(vllm):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plugin.register()
        plugin.register()
    assert vllm.platforms.current_platform.get_punica_wrapper() == plugin.WRAPPER
    assert vllm.envs.environment_variables["LORA_OPS_VLLM"]() == "1"


def test_an_untested_version_gets_a_warning(vllm):
    vllm.__version__ = "0.36.0"
    with pytest.warns(UserWarning, match=r"tested with vLLM 0\.35\.0, and this is 0\.36\.0"):
        plugin.register()
    assert vllm.platforms.current_platform.get_punica_wrapper() == plugin.WRAPPER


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
    with pytest.warns(UserWarning, match="must be 0 or 1, got 'true'"):
        plugin.register()
    assert vllm.platforms.current_platform.get_punica_wrapper() == "its own"


def test_the_public_names():
    assert ours.__all__ == ["LoRAKernelMeta", "lora_expand", "lora_shrink"]
