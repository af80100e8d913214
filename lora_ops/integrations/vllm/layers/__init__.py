"""Serves vLLM's LoRA layers. takeover.py decides for each layer, and the other files know one kind each."""
