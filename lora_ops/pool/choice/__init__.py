"""Whose adapter a row has: the open blocks, the running calls, and the slot of each row."""
