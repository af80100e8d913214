"""What the tuner, the demo and the benchmark share: random operands, a check of values, and measurements.

It imports nothing else from lora_ops.
"""
