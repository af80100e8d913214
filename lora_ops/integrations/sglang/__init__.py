"""The plugin for SGLang. All of it is internal. See docs/sglang.md.

It works on top of whichever LoRA back end SGLang was started with, which serves all that we leave to it.
takeover.py decides for each layer, steps.py follows the batches, and the other files know the layers.
"""
