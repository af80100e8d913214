"""Layers whose weights a library holds in 4 bits. While the pool is attached they are packed for its ops."""
