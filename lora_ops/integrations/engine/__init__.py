"""What the plugins for vLLM and SGLang share. It imports neither engine, and all of it is internal.

A plugin leaves loading, sharding and evicting adapters to its engine, and serves each layer in one of three
ways. It takes the layer over, so that `linear` or `moe` computes the base and the adapters together. Or it
adds the adapters onto the engine's base layer: the add-on path. Or it leaves the layer to the engine.

    switch.py      the environment variable
    slots.py       each token's slot, at addresses that CUDA graphs can keep
    check.py       the check at start-up, which decides whether a way gives the right result
    samples.py     the random inputs and adapters of that check
    decision.py    tries a layer's ways in order, and reports where the layers went
    fp8.py         finds an FP8 weight and its scale in an engine's layer
    hardware.py    the GPUs on which quantised layers are taken over
"""
