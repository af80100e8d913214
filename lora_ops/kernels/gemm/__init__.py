"""The base GEMMs of `linear`, each with the adapters inside it or beside it."""
