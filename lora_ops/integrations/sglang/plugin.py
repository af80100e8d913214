"""The `sglang.srt.plugins` entry point. SGLang calls it in each of its processes.

SGLang would swallow an exception from here among its other output. So a failure gets the plugin's own line.
"""

import logging
import pkgutil
from typing import Any

from lora_ops.integrations.engine.decision import report_failure
from lora_ops.integrations.engine.switch import Switch

SWITCH = Switch("LORA_OPS_SGLANG")
logger = logging.getLogger("sglang.lora_ops")
# When it returns, the LoRA layers and their empty slots exist, and no graph has been captured.
_HOOKED = "sglang.srt.lora.lora_manager.LoRAManager.init_state"


def register() -> None:
    if not SWITCH.is_on():
        return
    try:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        pkgutil.resolve_name(_HOOKED)  # the registry would swallow this error too
        HookRegistry.register(_HOOKED, _serve, HookType.AFTER)
    except Exception as error:
        report_failure(error, "SGLang", logger)


def _serve(_result: Any, manager: Any, *_: Any, **__: Any) -> None:
    try:
        from lora_ops.integrations.sglang import takeover
    except Exception as error:
        report_failure(error, "SGLang", logger)
    else:
        takeover.serve(manager)
