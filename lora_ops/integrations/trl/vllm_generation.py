"""Generates GRPO's completions in a vLLM engine of the same process, which gets each adapter as a LoRA.

vLLM loads the base from its files, once. Each version of an adapter has a name and an id of its own there, so
neither a loaded LoRA nor a cached prefix of an earlier version can match a later request.
"""

import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.utils import CONFIG_NAME, cached_file
from trl.generation import vllm_generation

from lora_ops.integrations.transformers.training.attributes import temporarily
from lora_ops.pool.pool import Pool, adapted_model

_RANKS = (8, 16, 32, 64, 128, 256)  # those that vLLM's `max_lora_rank` can be
# The fields of an adapter's config that vLLM would refuse or ignore.
_UNSERVED_FIELDS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "rank_pattern",
    "alpha_pattern",
)


class _Published(NamedTuple):
    """A version of an adapter that vLLM has been given."""

    request: Any  # vLLM's `LoRARequest`
    version: object


class AdapterGeneration(vllm_generation.VLLMGeneration):
    """TRL's `VLLMGeneration`, which sends adapters in place of the model's weights.

    Args:
        pool: Has the adapters.
        engine_options: Further arguments for `vllm.LLM`.
        **kwargs: As for TRL's class.
    """

    def __init__(self, pool: Pool, engine_options: Mapping[str, Any], **kwargs: Any) -> None:
        self._pool, self._engine_options = pool, engine_options
        self._published: dict[str, _Published] = {}
        self._lora_ids = itertools.count(1)
        self._folder = tempfile.TemporaryDirectory(prefix="lora-ops-")
        super().__init__(**kwargs)

    def _init_vllm(self) -> None:
        if not hasattr(vllm_generation, "LLM"):
            return super()._init_vllm()  # which says that vLLM is missing
        with temporarily(vllm_generation, LLM=functools.partial(self._engine, vllm_generation.LLM)):
            super()._init_vllm()

    def _engine(self, engine_class: Any, weight_transfer_config: object = None, **options: Any) -> Any:
        adapted = adapted_model(self._pool)
        rank = next(rank for rank in _RANKS if rank >= adapted.max_rank)
        lora = {"enable_lora": True, "max_loras": adapted.memory.num_slots, "max_lora_rank": rank}
        options |= lora | dict(self._engine_options)
        engine = engine_class(**options)
        # Only now are a Hub model's files sure to be here.
        config_file = cached_file(options["model"], CONFIG_NAME, revision=options.get("revision"))
        check_same_base(adapted.model, Path(str(config_file)).parent)
        return engine

    def sync_weights(self) -> None:
        """Does nothing: `serving` sends each adapter when a batch first needs its new values."""

    @contextmanager
    def serving(self, names: Sequence[str | None]) -> Iterator[None]:
        """Has the engine answer each prompt of a call with the adapter at its position in `names`."""
        requests = {name: self._request(name) for name in dict.fromkeys(names) if name is not None}
        by_prompt = [None if name is None else requests[name] for name in names]
        with temporarily(self.llm, generate=functools.partial(self.llm.generate, lora_request=by_prompt)):
            yield

    def _request(self, name: str) -> Any:
        """Returns the request for an adapter's present values, and sends them if they are new."""
        from vllm.lora.request import LoRARequest

        packed = adapted_model(self._pool).selection.pager.packed(name)
        version, earlier = (packed.source, packed.version()), self._published.get(name)
        if earlier is not None and earlier.version == version:
            return earlier.request
        check_servable(self._pool, name)
        lora_id = next(self._lora_ids)
        self._pool.save(name, folder := os.path.join(self._folder.name, str(lora_id)))
        self._published[name] = _Published(LoRARequest(f"{name}@{lora_id}", lora_id, folder), version)
        if earlier is not None:
            self.llm.llm_engine.remove_lora(earlier.request.lora_int_id)
            shutil.rmtree(earlier.request.lora_path)
        return self._published[name].request


def check_same_base(model: torch.nn.Module, folder: Path) -> None:
    """Refuses a model whose weights are not those in a folder's safetensors files, from which vLLM loads.

    It compares the last row of each matrix that has the same name in both.
    """
    weights = {key: weight for key, weight in model.named_parameters() if weight.dim() == 2}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in sorted(weights.keys() & file.keys()):
                stored, held = file.get_slice(key), weights[key].detach()
                row, last = stored[stored.get_shape()[0] - 1 :][0], held[-1].cpu()
                # The model may have been loaded in any of these, and cast since.
                loaded = (row.to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16))
                is_same = any(torch.equal(values.to(last.dtype), last) for values in loaded)
                if stored.get_shape() != list(held.shape) or not is_same:
                    raise ValueError(
                        f"use_vllm generates with the base in {folder}, and the model's {key} differs from "
                        "it: save the base with save_pretrained, and load it from there"
                    )


def check_servable(pool: Pool, name: str) -> None:
    """Refuses an adapter that is more than LoRA, at one rank and scaling, on the blocks' linear layers."""
    config, model = pool.config(name), adapted_model(pool).model
    ends = (model.get_input_embeddings(), model.get_output_embeddings())  # type: ignore[operator]
    found = [field for field in _UNSERVED_FIELDS if config[field]] + ["bias"] * (config["bias"] != "none")
    found += [f"LoRA in {path}" for path in config["target_modules"] if model.get_submodule(path) in ends]
    found += ["a copy of a base weight" for key in pool.state_dict(name) if ".lora_" not in key]
    if found:
        raise ValueError(f"use_vllm cannot generate for {name!r}, which has {found[0]}")
