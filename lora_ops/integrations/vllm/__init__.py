"""vLLM's dense LoRA calls on the kernels of lora-ops. They do not need vLLM. See docs/vllm.md.

The names in `__all__` are public. Every submodule is internal.
"""

from lora_ops.integrations.vllm.calls import LoRAKernelMeta, lora_expand, lora_shrink

__all__ = ["LoRAKernelMeta", "lora_expand", "lora_shrink"]
