"""`lora-ops tune`: searches for the plans that a table holds. Nothing here runs while serving."""
