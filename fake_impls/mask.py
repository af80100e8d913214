"""Dropout's mask, which every kernel that reads x computes anew from a seed, so that it is never stored.

In 32-bit arithmetic, with the seed's two words:

    row key      row * ROW_STEP + seed[0], after two rounds of shift, xor and multiply
    column key   c ^ (c >> 15) | 1, with c = column * COLUMN_STEP + seed[1]
    kept         row key * column key >= floor(p * 2^24) * 2^8

An odd factor keeps a uniform key uniform, so an element costs one multiplication and one comparison.
What is kept is multiplied by 1 / (1 - p). p is clamped to 0..1, and at 1 the factor is 0.
"""

ROW_STEP = 0x1E3779B1
COLUMN_STEP = 0x2C1B3C6D
MIX_FACTORS = (0x7FEB352D, 0x297A2D39)
LEVELS = 1 << 24
SEED_WORDS = 2
