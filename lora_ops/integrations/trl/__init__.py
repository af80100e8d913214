"""TRL's trainers, for all the trainable adapters of a pool at once.

sft, dpo, reward, grpo   a trainer each
replay                   runs TRL's loss on each adapter's rows of one forward pass
metrics                  TRL's metrics, for each adapter
references               each adapter as it was when training began
heads                    TRL's fused head, for adapters that change the head
chat_tokens              the tokens that a chat template adds
recording                keeps a forward pass's outputs, and its routers' logits
buffer                   GRPO's completions, in step with the data loader and in checkpoints
vllm_generation          GRPO's adapters in a vLLM engine
rewards                  GRPO's advantages and reward statistics, for each adapter
"""

from lora_ops.integrations.trl.dpo import DPOTrainer
from lora_ops.integrations.trl.grpo import GRPOTrainer
from lora_ops.integrations.trl.reward import RewardTrainer
from lora_ops.integrations.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "RewardTrainer", "SFTTrainer"]
