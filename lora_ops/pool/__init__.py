"""Runs PEFT adapters on a whole model.

pool         the calls that users make
model        patches a model's forwards, and restores them
layers/      the adapted forward of each kind of module
slots/       the slots' memory, paging, and the slot that each row uses
peft/        reads and writes PEFT's format
training/    parameters, their gradients, and gradient checkpointing
"""

from lora_ops.pool.pool import attach

__all__ = ["attach"]
