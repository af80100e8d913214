"""The `vllm.general_plugins` entry point. vLLM calls it in each of its processes, perhaps more than once."""

import os
import warnings

VARIABLE = "LORA_OPS_VLLM"
TESTED_VERSION = "0.35.0"
WRAPPER = "lora_ops.integrations.vllm.wrapper.LoraOpsPunicaWrapper"


def register() -> None:
    setting = os.environ.get(VARIABLE, "")
    if setting != "1":
        if setting not in ("", "0"):
            warnings.warn(f"{VARIABLE} must be 0 or 1, got {setting!r}: lora-ops stays off", stacklevel=2)
        return

    import vllm
    from vllm import envs
    from vllm.platforms import current_platform

    if vllm.__version__.partition("+")[0] != TESTED_VERSION:
        warnings.warn(
            f"lora-ops is tested with vLLM {TESTED_VERSION}, and this is {vllm.__version__}. "
            f"If adapters misbehave, unset {VARIABLE}.",
            stacklevel=2,
        )
    type(current_platform).get_punica_wrapper = staticmethod(lambda: WRAPPER)
    # vLLM keys its cache of compiled models by the variables listed there. Without this entry it would
    # load a graph that was traced through its own wrapper, or load ours once the plugin is off.
    envs.environment_variables[VARIABLE] = lambda: setting
