"""Runs PEFT adapters on a whole model. Each part imports only those below it.

pool              the calls that users make
families          the registry of libraries whose models, callers or files need an integration
merging           writes an adapter into the base
training/         parameters, their gradients, and gradient checkpointing
files/            reads and writes an adapter's files, and matches their tensors to the layers
model             a model with its adapted layers
calls             the stand-in for a model's `forward`
layers/           a class for each kind of module, and their registry
patches           puts our methods in the place of an object's own
choice/           whose adapter a row has: `use` blocks, running calls, and the rows' slots
store/            the slots' memory, and paging
peft/             PEFT's config and keys
torch_internals   PyTorch's private names
"""

from lora_ops.pool.pool import attach

__all__ = ["attach"]
