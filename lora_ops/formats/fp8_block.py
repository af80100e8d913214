"""E4M3 codes, with a float32 scale for each block of 128 outputs and 128 inputs."""

from fake_impls.checks import SCALE_BLOCK
from lora_ops.formats.fp8 import Fp8


class Fp8Block(Fp8):
    name = "fp8_block"
    scale_block = (SCALE_BLOCK, SCALE_BLOCK)


FORMAT = Fp8Block()
