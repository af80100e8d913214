"""The types and switches that the ops, the tuning, the kernels and the PyTorch back end share."""
