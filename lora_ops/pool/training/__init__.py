"""Trainable adapters: their parameters, their gradients, and gradient checkpointing."""
