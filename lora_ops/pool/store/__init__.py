"""The slots' memory, the adapters outside it, and the paging between the two."""
