"""A whole expert layer: two grouped GEMMs whose last steps are the expand, each with a shrink beside it."""
