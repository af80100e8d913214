"""Gives each prompt of a diffusers pipeline its own stack of adapters.

family       what `attach`, `load` and `save` call
components   the parts of a pipeline that take adapters
pipelines    a pipeline's call, and which rows of its batches belong to which prompt
denoisers    a denoiser's call: its rows' adapters, and diffusers' `scale`
sources      finds an adapter's file
conversion   from the keys of diffusers, kohya and ComfyUI to PEFT's
saving       writes the file that diffusers loads
"""
