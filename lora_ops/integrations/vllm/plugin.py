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
            _hook_workers()
        except Exception as error:
            report_failure(error, "vLLM", logger)


@functools.cache
def _hook_workers() -> None:
    """Only workers go on to import vLLM's layers, which may start CUDA."""
    from vllm import envs
    from vllm.v1.worker.worker_base import WorkerBase

    # vLLM keys its cache of compiled models by the variables listed there. Without this entry it would
    # load a graph that was traced through its own kernels, or load ours once the plugin is off.
    envs.environment_variables[SWITCH.variable] = SWITCH.value
    construct = WorkerBase.__init__

    @functools.wraps(construct)
    def construct_and_install(worker: Any, *args: Any, **kwargs: Any) -> None:
        construct(worker, *args, **kwargs)
        try:
            if worker.vllm_config.lora_config is not None:
                from lora_ops.integrations.vllm.four_bit import refusals
                from lora_ops.integrations.vllm.layers import takeover

                refusals.guard(worker)
                takeover.install()
        except Exception as error:
            report_failure(error, "vLLM", logger)

    WorkerBase.__init__ = construct_and_install
