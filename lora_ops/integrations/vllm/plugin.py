"""The `vllm.general_plugins` entry point. vLLM calls it in each of its processes, perhaps more than once."""

import os
import warnings

VARIABLE = "LORA_OPS_VLLM"
ADD_ON = "add-on"
TESTED_VERSION = "0.35.0"
WRAPPER = "lora_ops.integrations.vllm.wrapper.LoraOpsPunicaWrapper"


def setting() -> str:
    return os.environ.get(VARIABLE, "")


def is_tested() -> bool:
    """Of any other vLLM, the plugin relies on the wrapper's interface alone."""
    import vllm

    return vllm.__version__.partition("+")[0] == TESTED_VERSION


def register() -> None:
    if setting() not in ("1", ADD_ON):
        if setting() not in ("", "0"):
            message = f"{VARIABLE} must be 0, 1 or {ADD_ON}, got {setting()!r}: lora-ops stays off"
            warnings.warn(message, stacklevel=2)
        return

    import vllm
    from vllm import envs
    from vllm.platforms import current_platform

    if not is_tested():
        warnings.warn(
            f"lora-ops is tested with vLLM {TESTED_VERSION}, and this is {vllm.__version__}, so every layer "
            f"stays on the add-on path. If adapters misbehave, unset {VARIABLE}.",
            stacklevel=2,
        )
    type(current_platform).get_punica_wrapper = staticmethod(_wrapper)
    # vLLM keys its cache of compiled models by the variables listed there. Without this entry it would
    # load a graph that was traced through its own wrapper, or load ours once the plugin is off.
    envs.environment_variables[VARIABLE] = setting


def _wrapper() -> str:
    """A worker asks just before it builds its LoRA layers. No other process needs to import them."""
    if is_tested():
        from lora_ops.integrations.vllm.layers import takeover

        takeover.install()
    return WRAPPER
