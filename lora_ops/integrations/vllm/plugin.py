"""The `vllm.general_plugins` entry point. vLLM calls it in each of its processes, perhaps more than once.

Whatever goes wrong here, or in what it installs, is logged, and leaves vLLM as it would be without us.
"""

import functools
import logging
from typing import Any

from lora_ops.integrations.engine.decision import report_failure
from lora_ops.integrations.engine.switch import Switch

SWITCH = Switch("LORA_OPS_VLLM")
# Only loggers under this name reach vLLM's log.
logger = logging.getLogger("vllm.lora_ops")


def register() -> None:
    if SWITCH.is_on():
        try:
            _hook_platform()
        except Exception as error:
            report_failure(error, "vLLM", logger)


@functools.cache
def _hook_platform() -> None:
    """A worker asks the platform for its wrapper just before it builds LoRA layers. No other process does."""
    from vllm import envs
    from vllm.platforms import current_platform

    # vLLM keys its cache of compiled models by the variables listed there. Without this entry it would
    # load a graph that was traced through its own kernels, or load ours once the plugin is off.
    envs.environment_variables[SWITCH.variable] = SWITCH.value
    name_wrapper = current_platform.get_punica_wrapper

    def hook_manager_and_name_wrapper(*args: Any, **kwargs: Any) -> Any:
        _hook_manager()
        return name_wrapper(*args, **kwargs)

    type(current_platform).get_punica_wrapper = staticmethod(hook_manager_and_name_wrapper)


@functools.cache
def _hook_manager() -> None:
    try:
        from lora_ops.integrations.vllm.layers import takeover

        takeover.install()
    except Exception as error:
        report_failure(error, "vLLM", logger)
