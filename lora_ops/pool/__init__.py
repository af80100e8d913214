"""Runs PEFT adapters on a whole model.

pool         the calls that users make; `use` has the block that one of them returns
model        a model's adapted layers; `patches` puts our methods in place, and `changes` watches the model
calls        stand-ins for `forward` and `generate`, with `whisper` and `continuous_batching`
merging      writes an adapter into the base
layers/      the adapted forward of each kind of module
slots/       the slots' memory, paging, the open blocks, and the slot that each row uses
peft/        reads and writes PEFT's format
training/    parameters, their gradients, and gradient checkpointing
"""

from lora_ops.pool.pool import attach

__all__ = ["attach"]
