"""Runs PEFT adapters on a whole model.

files, config, patterns          read an adapter
keys, tensors, expert_tensors    check its tensors against the model
targets, layers/, adapted        choose the layers, and stand in for their forwards
bank, image, paging              the slots, and the adapters that wait outside them
inputs, assignment               the slot of each sequence, and the routings that follow from it
training, linking, rewinding     parameters, their gradients, and recomputed forward passes
saving                           write an adapter
pool                             the calls that users make
"""

from lora_ops.pool.pool import attach

__all__ = ["attach"]
