"""Where Hugging Face's models encode images, videos and sounds, and how those map to placeholder tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from lora_ops.pool import torch_internals
from lora_ops.pool.choice.inputs import Media

# From a config and an encoder's tensor arguments.
Describe = Callable[[Media, Any, Sequence[Tensor]], Media]


def _plain(media: Media, config: Any, tensors: Sequence[Tensor]) -> Media:
    """Images of one size, with no mask or sizes to tell them apart, give as many features each."""
    is_even = len(tensors) == 1 and tensors[0].is_floating_point() and tensors[0].dim() == 4
    return media._replace(even_sizes=tensors[0].shape[:1]) if is_even else media


def _unknown(media: Media, config: Any, tensors: Sequence[Tensor]) -> Media:
    return media


def _flat_patches(media: Media, config: Any, tensors: Sequence[Tensor]) -> Media:
    """The tower takes the patches of all images as rows, and reorders them only within an image."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if not floats or floats[0].dim() != 2:
        return media
    patches = floats[0].shape[0]
    return media._replace(even_sizes=(patches, patches // config.vision_config.spatial_merge_size**2))


def _even_tiles(media: Media, config: Any, tensors: Sequence[Tensor]) -> Media:
    """The model drops its padding, and each tile that is left gives as many features."""
    return media._replace(even_sizes=None)


def _tiles_by_size(media: Media, config: Any, tensors: Sequence[Tensor]) -> Media:
    from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

    sizes = [tensor for tensor in tensors if tensor.dim() == 2]
    if len(sizes) != 1 or torch_internals.is_tracing():
        return media
    grid = config.image_grid_pinpoints, config.vision_config.image_size
    return media._replace(items=tuple(image_size_to_num_patches(size, *grid) for size in sizes[0].tolist()))


def _whole_sounds(media: Media, config: Any, tensors: Sequence[Tensor]) -> Media:
    sounds = [tensor for tensor in tensors if tensor.dim() == 3]
    return (
        media._replace(items=(1,) * sounds[0].shape[0])
        if sounds and not torch_internals.is_tracing()
        else media
    )


def _padded_patches(media: Media, config: Any, tensors: Sequence[Tensor]) -> Media:
    """The tower takes each image's patches, padded with positions of -1. The projector takes the tokens."""
    positions = [tensor for tensor in tensors if tensor.dim() == 3 and not tensor.is_floating_point()]
    if len(positions) != 1:
        return _whole_sounds(media, config, tensors) if media.token_id == config.audio_token_id else media
    patches = (positions[0] != -1).all(2).sum(1)
    return media._replace(item_tokens=patches // config.vision_config.pooling_kernel_size**2)


_BY_MODEL_TYPE: dict[str, Describe] = {
    "gemma4": _padded_patches,
    "idefics3": _even_tiles,
    "llava_next": _tiles_by_size,
    "qwen2_5_vl": _flat_patches,
    "qwen2_vl": _flat_patches,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _flat_patches),
    "smolvlm": _even_tiles,
}


class Encoder(NamedTuple):
    """What is known of a method that encodes the items of one modality."""

    token_id: int | None
    describe: Describe = _unknown
    config: Any = None

    def media(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Media:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        # Sizes in a list tell images apart too.
        is_sized = self.describe is _plain and kwargs.get("image_sizes") is not None
        return Media(self.token_id) if is_sized else self.describe(Media(self.token_id), self.config, tensors)


def placeholders(config: Any) -> dict[str, int]:
    """The token that stands for each modality in a prompt."""
    return {
        modality: token
        for word in ("index", "id")
        for modality in ("image", "video", "audio")
        if isinstance(token := getattr(config, f"{modality}_token_{word}", None), int)
    }


def encoders(model: nn.Module, config: Any) -> Iterator[tuple[nn.Module, str, Encoder]]:
    """Those of a Hugging Face model, each with its module and the name of its method."""
    kind = getattr(config, "model_type", "")
    for modality, token_id in placeholders(config).items():
        yield model, f"get_{modality}_features", Encoder(token_id, _BY_MODEL_TYPE.get(kind, _plain), config)
    # These have no such method around their towers and projectors.
    if kind == "qwen2_audio" and "audio_tower" in dict(model.named_children()):
        for name in ("audio_tower", "multi_modal_projector"):
            yield model.get_submodule(name), "forward", Encoder(config.audio_token_id, _whole_sounds)
    if kind == "phi4_multimodal" and (embedding := dict(model.named_children()).get("embed_tokens_extend")):
        yield embedding.get_submodule("image_embed"), "forward", Encoder(config.vision_config.image_token_id)
        yield embedding.get_submodule("audio_embed"), "forward", Encoder(config.audio_config.audio_token_id)
