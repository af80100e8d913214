"""E2M1 floats, as in MXFP4 and NVFP4."""

import torch

from lora_ops.formats._four_bit import FourBit, Unpacker, block_of


class Fp4(FourBit):
    name = "fp4"
    values = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
    usual_group_size = 32
    usual_scale_dtype = torch.float8_e8m0fnu

    def unpacker(self, dtype: torch.dtype) -> Unpacker:
        """Moves a code's bits to their places in a bfloat16, which is then its value over 2 ** 126.

        One multiplication makes two copies of the code: the upper for its sign, and the lower for the rest.
        In float16 the copies would overlap.
        """
        if dtype != torch.bfloat16:
            return super().unpacker(dtype)
        lines = [".reg .b32 low, high, bits", "mov.b32 low, $4", "shr.b32 high, $4, 8"]
        for i in range(4):
            shift = 4 * (i % 2)
            lines += [
                f"and.b32 bits, {'low' if i < 2 else 'high'}, {0x000F000F << shift:#x}",
                f"mul.lo.u32 bits, bits, {0x1040 >> shift:#x}",
                f"and.b32 ${i}, bits, 0x81c081c0",
            ]
        return Unpacker(block_of(lines), exponent=126)


FORMAT = Fp4()
