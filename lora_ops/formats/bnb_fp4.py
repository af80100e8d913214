"""What bitsandbytes calls FP4. Its sizes are not those of E2M1, nor in their order."""

from lora_ops.formats._four_bit import FourBit

# In twelfths: 0, 1/16, 8, 12, 4, 6, 2 and 3, rounded to float32.
_SIZES = (
    0.0,
    0.0052083334885537624,
    0.6666666865348816,
    1.0,
    0.3333333432674408,
    0.5,
    0.1666666716337204,
    0.25,
)


class BnbFp4(FourBit):
    name = "bnb_fp4"
    values = (*_SIZES, *(0.0 - size for size in _SIZES))


FORMAT = BnbFp4()
