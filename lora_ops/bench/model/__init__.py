"""`lora-ops bench --suite model`: whole models with random weights, bare, with the pool, and with PEFT.

setups     the models and batches
building   random weights and adapters, and the three models that share them
stepping   a prefill and a decode step of one model, compiled and captured if asked
checking   whether the logits are right
suite      the order of the work, the table and the results file
"""
