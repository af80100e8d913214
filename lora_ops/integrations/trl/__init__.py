"""TRL's trainers, for all the trainable adapters of a pool at once."""

from lora_ops.integrations.trl.sft import SFTTrainer

__all__ = ["SFTTrainer"]
