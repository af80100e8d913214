"""What layers with one weight matrix share: LoRA's buffers, and a gain and a shift for each output.

The two serve DoRA and replaced biases alike: y becomes y * gain + shift.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lora_ops.pool.choice.rows import Rows
from lora_ops.pool.layers import token_rows
from lora_ops.pool.layers.base import REPLACED, AdaptedLayer, Base, Creation, SavedLora, Update, Values
from lora_ops.pool.layers.lora_weights import LoraSlots, LoraWeights
from lora_ops.pool.layers.obstacles import Obstacle
from lora_ops.pool.peft import keys
from lora_ops.pool.peft.config import Config
from lora_ops.pool.peft.keys import Parts
from lora_ops.pool.store.memory import Spec

AFFINE = ("gain", "shift")
# DoRA's, from which the gain is computed. No layer multiplies by it: it is kept to be trained and saved.
MAGNITUDE = "magnitude"
PER_OUTPUT = (*AFFINE, MAGNITUDE)
# B's bias times the scaling. It is part of the delta, so unlike the shift it follows a strength.
LORA_BIAS = "lora_bias"

_BLOCK_ELEMENTS = 1 << 24


class MatrixLayer(AdaptedLayer):
    # What the module multiplies its product with, and so the adapter's too.
    output_scale = 1.0
    is_parameter = False  # PEFT adapts its weight, through `target_parameters`, and not the module

    def __init__(self, path: str, module: nn.Module, lora: LoraSlots) -> None:
        super().__init__(path, module)
        self.lora = lora

    def loras(self) -> list[LoraSlots]:
        return [self.lora]

    def initial(self, rank: int, scaling: float) -> Values:
        return super().initial(rank, scaling * self.output_scale)

    def as_matrix(self, weight: Tensor) -> Tensor:
        """Returns a weight as [N, K], from how the module stores it."""
        return weight.T if self.is_transposed else weight

    def as_slot(self, weight: Tensor) -> Tensor:
        """Turns a weight from how the module stores it to how a slot does, or back."""
        return weight if self.lora.is_table else self.as_matrix(weight)

    def columns(self, start: int, stop: int) -> Tensor:
        """Returns some columns of the base weight, as [N, stop - start]."""
        return self.as_matrix(self.module.weight)[:, start:stop]

    def replacement(self, weight: Tensor) -> Values:
        """The values that put this weight in the place of the module's."""
        raise NotImplementedError

    def specs(self) -> dict[str, Spec]:
        outputs = (self.lora.out_features,)
        affine = {
            "gain": Spec(outputs, torch.float32, neutral=1),
            "shift": Spec(outputs, torch.float32, neutral=0),
            MAGNITUDE: Spec(outputs, torch.float32, neutral=0),
            LORA_BIAS: Spec(outputs, torch.float32, neutral=0),
        }
        return super().specs() | affine

    def values(
        self,
        lora_weights: LoraWeights | None,
        magnitude: Tensor | None,
        lora_bias: Tensor | None,
        replaced: Values,
    ) -> Values:
        """Returns what the buffers hold for an adapter's tensors. `replaced` may have a weight and a bias."""
        weight = replaced.get("weight")
        values = {} if weight is None else self.replacement(weight)
        if lora_weights is not None:
            values |= self.lora.values(
                lora_weights._replace(scaling=lora_weights.scaling * self.output_scale)
            )
        if lora_weights is None and "bias" in values:
            return values | {"bias": replaced.get("bias", values["bias"])}
        if lora_weights is not None and lora_bias is not None:
            values[LORA_BIAS] = lora_weights.scaling * lora_bias.float()
            if not values[LORA_BIAS].isfinite().all():
                raise ValueError(
                    f"{self.path} would not be finite: its lora_bias times its scaling overflows"
                )
        if magnitude is None and "bias" not in replaced:
            return values

        gain = torch.ones(self.lora.out_features, dtype=torch.float32, device=self.device)
        if lora_weights is not None and magnitude is not None:
            values[MAGNITUDE] = magnitude
            gain = magnitude.to(gain) / self.row_norms(lora_weights, weight)
        base_bias = self._base_bias(gain)
        # The gain reaches the base's bias with the rest of y, so the shift takes that out again.
        shift = replaced.get("bias", base_bias).to(gain) - gain * base_bias
        if not (gain.isfinite() & shift.isfinite()).all():
            raise ValueError(f"{self.path} would not be finite: DoRA cannot normalise a row of zeros")
        return values | {"gain": gain, "shift": shift}

    def row_norms(self, lora_weights: LoraWeights, weight: Tensor | None) -> Tensor:
        """Returns the row norms of W + sBA. It expands the square, so as not to make a matrix like W."""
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

    def rehearse(self, rows: Rows, x: Tensor) -> Tensor | None:
        return self.adapted(rows, functools.partial(self.sample_output, rows), x)

    def sample_output(self, rows: Rows) -> Tensor:
        """Zeros like the result of the module's forward."""
        shape = rows.sequences, rows.length, self.lora.out_features
        return torch.zeros(shape, dtype=self.lora.dtype, device=self.device)

    def affine(self, rows: Rows, y: Tensor) -> Tensor:
        if self.needs(LORA_BIAS):
            y = (rows.by_slot(y) + rows.weighted_sum(self.buffers[LORA_BIAS])[:, None].to(y.dtype)).view(
                y.shape
            )
        if not self.needs("gain"):
            return y
        gain, shift = self._by_row(rows, "gain", neutral=1), self._by_row(rows, "shift", neutral=0)
        return torch.addcmul(shift, rows.by_slot(y), gain).to(y.dtype).view(y.shape)

    def _by_row(self, rows: Rows, name: str, neutral: float) -> Tensor:
        """Returns a buffer's vector for each run of rows, as [runs, 1, N], linked for gradients."""
        if not (tensor := self.tensor(name)).requires_grad:
            return self.buffers[name].of(rows.slots)[:, None]
        slots = self.trained_rows(rows).slots
        return torch.where(slots[:, None] < 0, neutral, tensor[slots])[:, None]

    def dropout(self) -> Tensor | None:
        """Returns each slot's probability for the kernels. That is 0 where `with_dora_dropout` drops."""
        probabilities = super().dropout()
        if probabilities is None or not self.has_dora_dropout:
            return probabilities
        return probabilities.masked_fill(self.tensor(MAGNITUDE).detach().any(1), 0)

    def with_dora_dropout(self, rows: Rows, base: Base, *inputs: Any) -> Any:
        """Returns what `adapted` does, with dropout as PEFT applies it under DoRA.

        There the gain sees only the inputs that are kept, so the rest take a second product with the weight.
        """
        probabilities = super().dropout() if self.has_dora_dropout and self.needs(MAGNITUDE) else None
        if probabilities is None:
            return self.adapted(rows, base, *inputs)
        x = inputs[0]
        slots, has_dora = self.trained_rows(rows).slots, self.buffers[MAGNITUDE].of(rows.slots).any(1)
        p = torch.where(has_dora, probabilities[slots], 0)[:, None, None]
        runs = rows.by_slot(x)
        is_kept = torch.rand(runs.shape, device=x.device) >= p
        kept = (runs * torch.where(is_kept, 1 / (1 - p), 0)).to(x.dtype).view(x.shape)
        y, rest = self.adapted(rows, functools.partial(self.original, kept), kept), self.original(x - kept)
        bias = getattr(self.module, "bias", None)
        return y + (rest if bias is None else rest - bias.to(rest.dtype))

    def norms_of(self, values: Values) -> Tensor:
        """Returns the norms by which DoRA divides, for an adapter's values."""
        weight = values.get("weight")
        return self.row_norms(self._unscaled(values), None if weight is None else self.as_slot(weight))

    def with_dora(self, values: Values) -> Values:
        if self.is_parameter:
            return super().with_dora(values)
        return self.values(self._unscaled(values), self.norms_of(values), None, {})

    def bias_change(self, values: Values) -> Tensor:
        """Returns the part of an adapter's shift that is not there to keep the gain from the base's bias."""
        gain, shift = values["gain"].detach().cpu(), values["shift"].detach().cpu()
        base_bias = self._base_bias(gain)
        return shift - (base_bias - gain * base_bias)

    def _base_bias(self, like: Tensor) -> Tensor:
        bias = getattr(self.module, "bias", None)
        return torch.zeros_like(like) if bias is None else bias.detach().to(like)

    def created(self, creation: Creation) -> Values:
        config, path = creation.config, self.path
        is_parameter = config.targets.has_parameter([path], "weight")
        is_linear = path in creation.linear_paths and bool(creation.expert_modules or not self.is_parameter)
        if not (is_parameter or config.targets.has_module([path], is_linear) or path in creation.tied_paths):
            return {}
        spelling = path + ".weight" * is_parameter
        rank, scaling = config.rank.at(spelling), config.scaling(spelling) * self.output_scale
        keys.check_rank(path, rank, self.lora.max_rank, creation.max_rank)
        return self.lora.values(self.lora.initial(rank, scaling, creation.init))

    def read(self, found: list[Parts], replaced: Values, config: Config, max_rank: int) -> Values:
        if not found:
            return self.values(None, None, None, replaced)
        if len(found) > 1:
            raise ValueError(
                f"{found[0].path} and {found[1].path} are one module, which takes one pair of A and B"
            )
        parts, lora = found[0], self.lora
        # For a targeted parameter, the patterns see its name too.
        is_parameter = config.targets.has_parameter(parts.spellings, "weight")
        spellings = [path + ".weight" * is_parameter for path in parts.spellings]
        rank = config.rank.at(*spellings)
        keys.check_rank(parts.path, rank, lora.max_rank, lora.max_rank)

        def matrix(part: str, *shape: int) -> Tensor:
            return parts.take(part).checked(shape, lora.dtype, f"this model and the config's rank of {rank}")

        if is_parameter and self.is_transposed:
            # PEFT adds BA to a parameter as it is stored, and these store in_features first.
            b, a = matrix(keys.A, rank, lora.out_features).T, matrix(keys.B, lora.in_features, rank).T
        else:
            names = lora.key_parts
            a, b = matrix(names[0], rank, lora.in_features), matrix(names[1], lora.out_features, rank)
        lora_weights = LoraWeights(a, b, config.scaling(*spellings))

        def vector(part: str, field: str) -> Tensor:
            return parts.take(part, f"{field} is on").checked([lora.out_features], torch.float32)

        magnitude = vector(keys.MAGNITUDE, "use_dora") if config.use_dora else None
        return self.values(
            lora_weights, magnitude, vector(keys.BIAS, "lora_bias") if config.lora_bias else None, replaced
        )

    def check_replaceable(self, name: str) -> None:
        if name not in ("weight", "bias"):
            raise Obstacle(f"the pool keeps no copies of its {name}")

    def with_copy(self, values: Values) -> Values:
        tensors: Values = dict(self.module.named_parameters(recurse=False))
        if "shift" in values:
            tensors["bias"] = tensors["bias"] + values["shift"].to(self.device)
        rest = {name: value for name, value in values.items() if name not in PER_OUTPUT}
        return rest | self.values(None, None, None, tensors)

    def _unscaled(self, values: Values) -> LoraWeights:
        """An adapter's A and B for the weight itself, before the module's `output_scale`."""
        a, b, scaling = self.lora.weights(values)
        return LoraWeights(a, b, scaling / self.output_scale)

    def saved_loras(self, values: Values) -> Iterator[SavedLora]:
        if "rank" in values:
            (a, b, scaling), name = self._unscaled(values), self.path + ".weight" * self.is_parameter
            paths = (f"{self.path}.{part}" for part in self.lora.key_parts)
            yield SavedLora(name, self.is_parameter, len(a), scaling, dict(zip(paths, (a, b), strict=True)))

    def saved_others(self, values: Values, config: Config) -> tuple[Values, Values]:
        """Undoes `values`: DoRA's magnitude or `lora_bias`, and the module's replaced tensors."""
        lora: Values = {}
        replaced = {}
        if "weight" in values:
            replaced["weight"] = self.as_slot(values["weight"])
        if "bias" in values and "rank" not in values:
            replaced["bias"] = values["bias"]
        if LORA_BIAS in values:
            lora[keys.BIAS] = values[LORA_BIAS] / (float(values["scaling"]) or 1)
        if "gain" not in values:
            return lora, replaced
        change = self.bias_change(values)
        if MAGNITUDE in values:
            lora[keys.MAGNITUDE] = values[MAGNITUDE]
        if change.any():
            replaced["bias"] = self._base_bias(change) + change
        return lora, replaced

    def folded(self, values: Values) -> Values:
        if values.keys() != self.lora.specs().keys():
            return super().folded(values)
        matrix = self._unscaled(values).added_to(self.columns(0, self.lora.in_features))
        return self.replacement(self.as_matrix(matrix).to(self.lora.dtype))

    def updates(self, values: Values) -> Iterator[Update]:
        module = self.module
        yield Update(self, self.stored("weight"), functools.partial(self._merged_weight, values))
        has_bias = getattr(module, "bias", None) is not None
        if has_bias and ("gain" in values or LORA_BIAS in values):
            yield Update(self, self.stored("bias"), functools.partial(self._merged_bias, values))
        elif has_bias and "bias" in values:
            yield Update(self, self.stored("bias"), values["bias"].detach)
        elif any(values[name].any() for name in ("shift", LORA_BIAS) if name in values):
            raise ValueError(f"{self.path} has no bias to take the adapter's")

    def _merged_bias(self, values: Values) -> Tensor:
        bias = self.module.bias.float()
        if "gain" in values:
            bias = torch.addcmul(values["shift"].to(bias), values["gain"].to(bias), bias)
        return bias + values[LORA_BIAS].to(bias) if LORA_BIAS in values else bias

    def _merged_weight(self, values: Values) -> Tensor:
        """Returns the weight with the adapter in it, in float32 and shaped as the module stores it."""
        weight = self.module.weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        matrix, by_token = self.as_matrix(weight), self.as_slot(weight)
        if REPLACED in values:
            by_token.copy_(values["weight"])
        if token_rows.TOKEN_IDS in values:
            by_token[values[token_rows.TOKEN_IDS].to(weight.device)] = values[token_rows.ROWS].to(weight)
        if "rank" in values:
            matrix.copy_(self._unscaled(values).added_to(matrix))
        if "gain" in values:
            matrix *= values["gain"].to(weight)[:, None]
        return weight
