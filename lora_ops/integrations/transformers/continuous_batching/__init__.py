"""Gives each request of transformers' continuous batching its own adapter.

manager     the calls that add requests, and the manager's life
steps       each step's tokens, with their slots
prefixes    keeps the cached prefixes of different adapters apart
turns       what each request has asked for, and when it gets its slots
"""
