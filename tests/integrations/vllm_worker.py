"""vLLM's CPU worker, for its CUDA wheel: `worker_cls` names it. It stands in for the compiled libraries."""

from collections import Counter
from contextlib import ExitStack

import torch
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.lora.punica_wrapper import punica_cpu, punica_gpu
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.integrations import vllm_stand_ins


def _is_inside_moe(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name == "lora::moe" or _is_inside_moe(parent))


class Worker(CPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        platform = type(current_platform)
        attention = AttentionBackendEnum["CPU_MLA" if vllm_config.model_config.use_mla else "TRITON_ATTN"]
        platform.get_attn_backend_cls = lambda *_, **__: attention.get_path()
        # The CPU's wrapper has no experts, and a GPU's runs in Triton's interpreter.
        punica_cpu.PunicaWrapperCPU = punica_gpu.PunicaWrapperGPU
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        torch.ops._C.init_cpu_memory_env = lambda _: None
        self.patches = ExitStack()
        self.patches.enter_context(vllm_stand_ins.experts_on_the_cpu())
        self.patches.enter_context(vllm_stand_ins.fp8_on_the_cpu())
        if vllm_config.model_config.use_mla:
            self.patches.enter_context(vllm_stand_ins.mla_on_the_cpu())
        if vllm_config.model_config.quantization == "compressed-tensors":
            self.patches.enter_context(vllm_stand_ins.four_bit_on_the_cpu())
        if vllm_config.additional_config.get("compiles"):
            # On a CPU, vLLM would leave a model with adapters uncompiled.
            config = vllm_config.compilation_config
            config.mode, config.backend = CompilationMode.VLLM_COMPILE, "inductor"
            config.splitting_ops, config.compile_sizes = list(config._attention_ops), []
            # This pass looks up vLLM's compiled CUDA ops, and rewrites only those.
            FixFunctionalizationPass.__call__ = lambda *_: None
            # On a GPU the experts are one op, which the compiler does not look into.
            MoERunner._select_forward = lambda _: torch.ops.vllm.moe_forward
        super().__init__(vllm_config, *args, **kwargs)

    def sleep(self, level=1):
        """The CPU's worker does not sleep. A GPU's loses the parameters at level 2, and keeps the rest."""
        for parameter in self.model_runner.model.parameters() if level == 2 else ():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)

    def watch_ops(self):
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self.profile.start()

    def ops_seen(self):
        """The calls of our ops since `watch_ops`, less those that `moe` makes itself."""
        self.profile.stop()
        ours = [event for event in self.profile.events() if event.name.startswith("lora")]
        return Counter(event.name for event in ours if not _is_inside_moe(event))
