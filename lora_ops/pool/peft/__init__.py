"""PEFT's format: the fields of its config, and its keys."""
