"""Serves vLLM's 4-bit layers with our GEMMs, and keeps one copy of each weight on the GPU.

vLLM repacks a weight for its own kernel long before it builds the LoRA layers. So we pack the checkpoint's
tensors first, and hold the result in host memory. vLLM's layer stays whole until the check at start-up has
compared the two. Only then is vLLM's copy freed.

    checkpoints.py    reads the tensors of AWQ, GPTQ, compressed-tensors and MXFP4
    loading.py        does that whenever vLLM processes a layer's weights, at the start and in a reload
    linear.py, experts.py    the candidates
"""
