"""Calls into other libraries' LoRA kernels, to time them. They are imported when first used.

These are not public interfaces. The calls are those of vLLM 0.35.0 and SGLang 1.0.1.
"""
