"""A persistent GEMM for Hopper, in Gluon, whose last steps are the expand. So y is written once.

A program has three warpgroups around a ring of stages in shared memory. One loads (load.py), and two
multiply, each for half of a tile's rows (multiply.py). For every step of K the loader sends a tile of x and
one of the weight, by TMA. Then it sends B of each adapter among the tile's rows, with those rows of hidden
that are its own and zeros for the others (chunks.py). These are more steps of the same sum, so the rows need
no sorting.

strategy.py has the tile schedule's reasons, and the launch.
"""
