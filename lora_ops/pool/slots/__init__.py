"""The slots: their memory, which adapters are in them, and which one each row uses."""
