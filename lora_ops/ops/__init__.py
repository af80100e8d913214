"""The ops under `torch.ops.lora`: their registration, autograd and autocast, and what all back ends share."""
