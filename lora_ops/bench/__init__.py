"""The suites of `lora-ops bench`. driver.py runs them, and docs/bench.md describes them."""
