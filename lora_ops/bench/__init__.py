"""The benchmarks. driver.py runs a suite: dense, experts, model, training, vllm_calls or costs."""
