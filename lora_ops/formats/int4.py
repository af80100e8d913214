"""Integers from 0 to 15 less a zero point, as in GPTQ, AWQ and compressed-tensors."""

import torch

from lora_ops.formats._four_bit import FourBit, Unpacker, block_of


class Int4(FourBit):
    name = "int4"
    values = tuple(map(float, range(16)))
    default_zero = 8
    usual_group_size = 128
    usual_scale_dtype = torch.bfloat16

    def unpacker(self, dtype: torch.dtype) -> Unpacker:
        """Puts each code into the mantissa of the power of two whose last bit counts one."""
        offset, bits = (128.0, "0x43004300") if dtype == torch.bfloat16 else (1024.0, "0x64006400")
        lines = [".reg .b32 words, shifted", "mov.b32 words, $4"]
        for i in range(4):
            lines += [f"shr.b32 shifted, words, {4 * i}", f"lop3.b32 ${i}, shifted, 0x000f000f, {bits}, 0xea"]
        return Unpacker(block_of(lines), offset)


FORMAT = Int4()
