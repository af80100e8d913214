"""The suite `engine`: a whole vLLM or SGLang with LoRA off, with its own LoRA kernels, and with ours."""
