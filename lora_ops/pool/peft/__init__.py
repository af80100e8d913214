"""Reads and writes adapters in PEFT's format."""
