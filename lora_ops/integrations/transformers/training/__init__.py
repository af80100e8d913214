"""transformers' `Trainer`, for all the trainable adapters of a pool at once.

trainer       the methods of `Trainer` that change
settings      what is refused before training
batches       the data's `adapter` column, from examples to rows and tokens
losses        each adapter's share of a batch's loss
updates       each adapter's clipping, learning rate and logs
checkpoints   the adapters' folders, and a sharded optimiser's state
"""
