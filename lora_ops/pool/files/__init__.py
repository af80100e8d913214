"""Reads and writes an adapter's files, and matches their tensors to the model's layers."""
