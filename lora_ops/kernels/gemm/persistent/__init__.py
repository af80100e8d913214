"""A persistent GEMM for Hopper, in Gluon, whose last steps are the expand. So y is written once.

A program has three warpgroups around a ring of stages in shared memory. One loads (load.py), and two
multiply, each for half of a tile's rows (multiply.py). For every step of K the loader sends a tile of x and
one of the weight (steps.py). Then it sends B of each adapter among the tile's rows, with those rows of hidden
that have the adapter and zeros for the others (expand.py). These are more steps of the same sum. If a
NaN in B may have spread through those zeros, the program does its tiles again, with care (spoilage.py).

A tile takes its rows in the routing's order, so that it meets few adapters. Where they are consecutive in
memory, TMA reads x and writes y. Otherwise x is gathered, and y is scattered (store.py).

strategy.py has the tile schedule's reasons, and the launch. claims.py chooses a program's next tile.
"""
