"""Tiles from the shapes alone. Nothing is timed, and the same call always gets the same tiles."""

import functools

from lora_ops.tuning.tiles import RANK_RUN, Method, Plan, Shape, Target, Tiles

_remember = functools.lru_cache(maxsize=4096)


def _cdiv(size: int, block: int) -> int:
    return -(-size // block)


def _power_of_two(value: int, low: int, high: int) -> int:
    """The first power of two that is at least `value`, kept within low..high."""
    return max(low, min(high, 1 << max(0, value - 1).bit_length()))


def _tile_height(shape: Shape) -> int:
    return 16 if shape.rows <= 256 else 32 if shape.rows <= 512 or shape.itemsize == 4 else 64


@_remember
def shrink_tiles(shape: Shape, target: Target, forced: Tiles) -> Tiles:
    columns = len(shape.widths) * _cdiv(shape.rank, RANK_RUN) * RANK_RUN
    m = forced.block_size_m or _tile_height(shape)
    n = forced.block_size_n or _power_of_two(columns, 16, 64)
    k = forced.block_size_k or _power_of_two(shape.inputs, 16, 32 if shape.itemsize == 4 else 128)
    stages = forced.num_stages or max(1, min(4, target.shared_memory // ((m + n) * k * shape.itemsize) - 1))
    tiles = max(4, shape.rows // m) * _cdiv(columns, n)
    split = _power_of_two(target.multiprocessors // tiles, 1, _power_of_two(shape.inputs // (2 * k), 1, 8))
    return Tiles(
        m, n, k, forced.group_size_m or 1, forced.num_warps or 4, stages, split, 4 * target.multiprocessors
    )


@_remember
def expand_tiles(shape: Shape, target: Target, forced: Tiles) -> Tiles:
    m = forced.block_size_m or _tile_height(shape)
    n = forced.block_size_n or _power_of_two(max(shape.widths), 16, 64 if shape.itemsize == 4 else 128)
    k = forced.block_size_k or _power_of_two(shape.rank, 16, 16 if shape.itemsize == 4 else 64)
    return Tiles(
        m,
        n,
        k,
        forced.group_size_m or 1,
        forced.num_warps or 4,
        forced.num_stages or 1,
        1,
        8 * target.multiprocessors,
    )


@_remember
def add_plan(shape: Shape, target: Target, shrink: Tiles, expand: Tiles) -> Plan:
    return Plan(Method.ADD_AFTER, shrink_tiles(shape, target, shrink), expand_tiles(shape, target, expand))


@_remember
def linear_plan(shape: Shape, target: Target, shrink: Tiles, expand: Tiles, suits_tma: bool) -> Plan:
    plan = add_plan(shape, target, shrink, expand)
    if shape.rows > 512:
        return plan._replace(method=Method.DELTA_FIRST)
    if (
        shape.rows <= 128
        and shape.itemsize == 2
        and target.has_tma
        and suits_tma
        and not any(shrink + expand)
    ):
        width = sum(shape.widths)
        n, k = (128, 64) if width > 16384 else (64, 128 if shape.rows <= 32 else 64)
        split = max(1, min(4, target.multiprocessors // _cdiv(width, n), _cdiv(shape.inputs, k)))
        return plan._replace(method=Method.FUSED, base=Tiles(shape.rows, n, k, 1, 4, 4, split))
    return plan
