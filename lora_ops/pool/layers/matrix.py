"""What layers with one weight matrix share: LoRA's buffers, and a gain and a shift for each output.

The two serve DoRA, `lora_bias` and replaced biases alike: y becomes y * gain + shift.
"""

import torch
from torch import Tensor, nn

from lora_ops.pool.layers.base import Layer, Values
from lora_ops.pool.layers.lora_weights import LoraSlots, LoraWeights
from lora_ops.pool.slots.memory import Spec
from lora_ops.pool.slots.rows import Rows

AFFINE = ("gain", "shift")

_BLOCK_ELEMENTS = 1 << 24


class MatrixLayer(Layer):
    # What the module multiplies its product with, and so the adapter's too.
    output_scale = 1.0

    def __init__(self, path: str, module: nn.Module, lora: LoraSlots) -> None:
        super().__init__(path, module)
        self.lora = lora

    def loras(self) -> list[LoraSlots]:
        return [self.lora]

    def initial(self, rank: int, scaling: float) -> Values:
        return super().initial(rank, scaling * self.output_scale)

    def as_matrix(self, weight: Tensor) -> Tensor:
        """[N, K], from a weight as the module stores it."""
        return weight

    def columns(self, start: int, stop: int) -> Tensor:
        """Of the base weight as a matrix."""
        return self.as_matrix(self.module.weight)[:, start:stop]

    def replacement(self, weight: Tensor) -> Values:
        raise NotImplementedError

    def specs(self) -> dict[str, Spec]:
        outputs = (self.lora.out_features,)
        affine = {
            "gain": Spec(outputs, torch.float32, neutral=1),
            "shift": Spec(outputs, torch.float32, neutral=0),
        }
        return super().specs() | affine

    def values(
        self,
        lora_weights: LoraWeights | None,
        magnitude: Tensor | None,
        lora_bias: Tensor | None,
        replaced: Values,
    ) -> Values:
        """`magnitude` is DoRA's. `replaced` may hold a weight and a bias."""
        weight = replaced.get("weight")
        values = {} if weight is None else self.replacement(weight)
        if lora_weights is not None:
            values |= self.lora.values(
                lora_weights._replace(scaling=lora_weights.scaling * self.output_scale)
            )
        if lora_weights is None and "bias" in values:
            return values | {"bias": replaced.get("bias", values["bias"])}
        if magnitude is None and lora_bias is None and "bias" not in replaced:
            return values

        gain = torch.ones(self.lora.out_features, dtype=torch.float32, device=self.device)
        if lora_weights is not None and magnitude is not None:
            gain = magnitude.to(gain) / self.row_norms(lora_weights, weight)
        base_bias = getattr(self.module, "bias", None)
        base_bias = torch.zeros_like(gain) if base_bias is None else base_bias.to(gain)
        # The gain reaches the base's bias with the rest of y, so the shift takes that out again.
        shift = replaced.get("bias", base_bias).to(gain) - gain * base_bias
        if lora_weights is not None and lora_bias is not None:
            shift += gain * lora_weights.scaling * lora_bias.to(gain)
        if not (gain.isfinite() & shift.isfinite()).all():
            raise ValueError(f"{self.path} would not be finite: DoRA cannot normalise a row of zeros")
        return values | {"gain": gain, "shift": shift}

    def row_norms(self, lora_weights: LoraWeights, weight: Tensor | None) -> Tensor:
        """Of W + sBA, by expanding the square, since that matrix would be as large as W."""
        a, b = (matrix.to(self.device, torch.float32) for matrix in lora_weights[:2])
        b = b * lora_weights.scaling
        squares = (b @ (a @ a.T) * b).sum(1)
        step = max(1, _BLOCK_ELEMENTS // max(self.lora.out_features, self.lora.in_features))
        for start in range(0, a.shape[1], step):
            stop = min(start + step, a.shape[1])
            block = self.columns(start, stop) if weight is None else self.as_matrix(weight)[:, start:stop]
            block = block.to(a)
            squares += block.square().sum(1) + 2 * (block @ a[:, start:stop].T * b).sum(1)
        return squares.sqrt()

    def affine(self, rows: Rows, y: Tensor) -> Tensor:
        if not self.needs("gain"):
            return y
        gain, shift = (self.buffers[name].of(rows.slots)[:, None] for name in AFFINE)
        return torch.addcmul(shift, rows.by_slot(y), gain).to(y.dtype).view(y.shape)
