"""The plans that a search starts from, and the steps that it may take."""

from collections.abc import Iterator, Sequence

from lora_ops.tuning import base_product, heuristics
from lora_ops.tuning.arithmetic import power_of_two
from lora_ops.tuning.configs import Config, Method, Op, Plan, Shape, Target
from lora_ops.tuning.search.trial import Problem

_WARPS = (2, 4, 8)
_STAGES = (2, 3, 4, 6)
_SPLITS = (1, 2, 4, 8, 16)
_REGISTERS = (64, 88, 128, 168, 0)
_WAVES = (2, 4, 8, 16, 32, 64)  # programs for each multiprocessor

Ladders = dict[str, Sequence[int]]


def seeds(problem: Problem, target: Target) -> list[Plan]:
    """The rules' plan first, then one of each other method that could win."""
    (op, shape), plain = problem, heuristics.plain(problem.shape, target, Config(), Config())
    plans = [heuristics.plan(op, shape, target, Config(), Config()), plain]
    if op is Op.LINEAR:
        base = base_product.tiles(shape, target) or base_product.usual(shape)
        plans.append(
            Plan(Method.PROJECTED, heuristics.shrink_beside(base, shape, target), plain.expand, base)
        )
    elif heuristics.can_chain(shape) and (shape.top_k or shape.rows >= 2048):
        plans.append(plain._replace(method=Method.CHAINED, joint=heuristics.chain(shape, target)))
    return plans


def _blocks(low: int, high: int, size: int) -> list[int]:
    """Powers of two, up to the first that covers `size`."""
    return [block for block in (16, 32, 64, 128, 256, 512) if low <= block <= power_of_two(size, low, high)]


def _ladders(method: Method, shape: Shape, target: Target) -> dict[str, Ladders]:
    """For each of a plan's kernels, the values that its fields may take."""
    heights, depths = _blocks(16, 128, heuristics.sharing(shape) // 2), _blocks(64, 512, shape.inputs)
    widths = _blocks(64, 512, max(shape.widths))
    common: Ladders = {"programs": [waves * target.multiprocessors for waves in _WAVES], "num_warps": _WARPS}
    expand = {**common, "block_size_m": heights, "block_size_n": widths, "registers": _REGISTERS}
    shrink: Ladders = {"block_size_n": _blocks(16, 128, heuristics.columns(shape)), "split": _SPLITS}
    looped = {**common, "block_size_m": heights, "block_size_k": depths, "num_stages": _STAGES}
    if method is Method.CHAINED:
        chain: Ladders = {"block_size_m": heights[:2], "block_size_n": widths, "registers": _REGISTERS[1:]}
        # Experts fill a number of tiles that depends on the traffic, and a split chain wins only while
        # its programs fit one wave.
        return {"joint": {**looped, **chain, "split": (1,) if shape.top_k else _SPLITS}}
    if method is Method.PLAIN:
        return {"shrink": {**looped, **shrink}, "expand": expand}
    base: Ladders = {"block_size_n": (64, 128), "block_size_k": (64, 128), "num_stages": range(3, 9)}
    return {"joint": {**base, "split": (1, 2, 3, 4, 6, 8)}, "shrink": shrink, "expand": expand}


def _adjacent(ladder: Sequence[int], value: int) -> list[int]:
    rungs = list(ladder) if value in ladder else sorted([*ladder, value])
    place = rungs.index(value)
    return rungs[max(0, place - 1) : place] + rungs[place + 1 : place + 2]


def neighbours(plan: Plan, shape: Shape, target: Target, origin: Plan | None = None) -> Iterator[Plan]:
    """The plans one step away in one field. Given an `origin`, only in the fields that have left it."""
    for kernel, ladders in _ladders(plan.method, shape, target).items():
        tiles = getattr(plan, kernel)
        for field, ladder in ladders.items():
            now = getattr(tiles, field)
            if origin and origin.method is plan.method and now == getattr(getattr(origin, kernel), field):
                continue
            # A limit on registers changes nothing until it binds, so one step would not show its worth.
            for value in ladder if field == "registers" else _adjacent(ladder, now):
                yield _with(plan, kernel, tiles._replace(**{field: value}))


def _with(plan: Plan, kernel: str, tiles: Config) -> Plan:
    return Plan._make(tiles if name == kernel else old for name, old in plan._asdict().items())


def merged(origin: Plan, steps: Sequence[Plan]) -> Iterator[Plan]:
    """The first two steps from `origin` taken together, then the first three, and so on."""
    plan = steps[0]
    for step in steps[1:]:
        if step.method is plan.method is origin.method:
            for kernel in Plan._fields[1:]:
                fields = zip(
                    getattr(origin, kernel), getattr(plan, kernel), getattr(step, kernel), strict=True
                )
                plan = _with(plan, kernel, Config(*(new if own == old else own for old, own, new in fields)))
            yield plan


def _holds_its_sums(tiles: Config) -> bool:
    """Otherwise they spill from the registers, which is slow to compile and to run."""
    sums = tiles.block_size_m * tiles.block_size_n // (32 * tiles.num_warps)
    return 2 * sums <= (tiles.registers or 256)


def is_sound(plan: Plan, shape: Shape) -> bool:
    """Whether a plan keeps to the limit on scratch, and is worth compiling."""
    kernels = [plan.joint] if plan.method is Method.CHAINED else [plan.shrink, plan.expand]
    return plan.shrink.split <= heuristics.most_planes(shape) and all(map(_holds_its_sums, kernels))
