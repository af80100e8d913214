"""`lora-ops bench --suite model`: whole models with random weights, bare, with the pool, and with PEFT."""
