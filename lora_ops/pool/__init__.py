"""Runs PEFT adapters on a whole model.

files, config, tensors   read an adapter, and check it against the model
targets, layer           choose the layers to adapt, and hold their slots
assignment               the slot of each sequence, and the routings that follow from it
pool                     names, and the calls that users make
"""

from lora_ops.pool.pool import attach

__all__ = ["attach"]
