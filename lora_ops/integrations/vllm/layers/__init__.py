"""Runs vLLM's LoRA layers on `linear` and `moe`, base GEMM included.

takeover.py decides for each layer. linear.py and experts.py know the layers, and check.py compares results.
"""
