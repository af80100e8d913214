"""transformers' `Trainer`, for all the trainable adapters of a pool at once.

trainer       the methods of `Trainer` that change in a step and an evaluation
saving        those that change in saving and resuming
settings      what is refused before training
collation     the data's `adapter` column, from examples to rows and tokens
batches       a batch that knows its rows' adapters
losses        each adapter's share of a batch's loss
updates       each adapter's clipping, learning rate and logs
checkpoints   a checkpoint's files, and whether it is whole
attributes    `temporarily`
"""
