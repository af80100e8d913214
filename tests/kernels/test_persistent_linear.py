"""The persistent GEMM. Gluon has no interpreter, so without a GPU only its schedule is tested."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import lora_ops
from lora_ops.core.configs import Config
from lora_ops.core.operands import batch_of
from lora_ops.core.shapes import Shape
from lora_ops.core.steps import Steps
from lora_ops.core.target import Target
from lora_ops.kernels import bundles
from lora_ops.kernels.gemm.persistent import ring, strategy
from lora_ops.kernels.gemm.persistent.strategy import PersistentLinear, schedule_of
from lora_ops.kernels.launcher import launch_once
from lora_ops.kernels.lora.shrink import Room, new_hidden, prepare_shrink
from lora_ops.kernels.routing.tiles import rows_in_order
from lora_ops.kernels.strategy import Plan
from lora_ops.ops.fixed_routing import new_fixed_routing, route_into
from lora_ops.tuning import lookup
from tests.ops.test_blends import blended
from tests.ops.test_fixed_routing import with_routing
from tests.support.back_ends import patched, running_on
from tests.support.layers import cycle, in_fp8, make_layer, relaid
from tests.support.oracle import assert_right, assert_right_in_fp8, assert_same_bits
from tests.support.training import assert_close_gradients, gradients

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def origins_kernel(origins, schedule, N: tl.constexpr, config):
    row, column = ring.tile_origin(tl.program_id(0), schedule, N, config)
    tl.store(origins + 2 * tl.program_id(0), row)
    tl.store(origins + 2 * tl.program_id(0) + 1, column)


@given(
    rows=st.integers(1, 900),
    outputs=st.integers(1, 1100),
    width=st.sampled_from([128, 256]),
    group=st.integers(1, 5),
    programs=st.integers(1, 9),
)
def test_the_tiles_cover_y_and_none_overhangs_a_tall_one(rows, outputs, width, group, programs):
    schedule = schedule_of(rows, outputs, width, Target(programs, 0, True, True))
    assert schedule.tiles == schedule.whole_tiles or schedule.whole_tiles % schedule.programs == 0
    assert schedule.tiles - schedule.whole_tiles <= schedule.programs
    origins, covered = torch.empty(schedule.tiles, 2, dtype=torch.int32), torch.zeros(rows, outputs)
    with running_on("interpreter"):
        config = bundles.kernel_config(Config(block_size_n=width, group_size_m=group))
        origins_kernel[(schedule.tiles,)](origins, ring.Schedule(rows, 0, *schedule[1:]), outputs, config)
    for tile, (row, column) in enumerate(origins.tolist()):
        assert 0 <= row <= max(rows - 128, 0)
        covered[
            row : row + 128, column : column + (width if tile < schedule.whole_tiles else width // 2)
        ] += 1
    assert covered.min() == 1
    assert (covered[: rows - 128] == 1).all() or rows < 128


@triton.jit
def order_kernel(order, routing, rows, num_slots, PLACES: tl.constexpr, MOST_UNSORTED: tl.constexpr):
    place = tl.minimum(tl.arange(0, PLACES), rows - 1)
    tl.store(order + place, rows_in_order(routing, rows, num_slots, place, MOST_UNSORTED))


def order_of(routing, rows, num_slots, most_unsorted=0):
    order = torch.empty(rows, dtype=torch.int32)
    batch = batch_of(Steps(), routing, rows, [torch.empty(num_slots, 1, 1)])
    with running_on("interpreter"):
        order_kernel[(1,)](order, bundles.routing(batch), rows, num_slots, 64, most_unsorted)
    return order


@given(slots=st.lists(st.integers(-1, 3), min_size=2, max_size=40), data=st.data())
def test_a_fixed_routing_orders_exactly_the_rows_of_the_call(slots, data):
    """They are sorted unless rows past the call's end have adapters too."""
    routing, rows = new_fixed_routing(40, 3, "cpu"), data.draw(st.integers(1, 40))
    route_into(routing, torch.tensor(slots))
    padded = [slot if 0 <= slot < 3 else 3 for slot in slots] + [3] * 40
    order = order_of(routing, rows, 3).tolist()
    assert sorted(order) == list(range(rows))
    if min(padded[rows:]) == 3:
        assert order == sorted(range(rows), key=padded.__getitem__)


def test_the_rows_of_few_adapters_stay_as_they_are():
    routing = lora_ops.route(torch.tensor([4, -1, 1, 4]), 5)
    assert [order_of(routing, 4, 5, most).tolist() for most in (1, 2)] == [[2, 0, 3, 1], [0, 1, 2, 3]]


def test_blends_are_ordered_by_their_first_two_slots():
    slots = torch.tensor([[2, 0, 1], [0, 1, 2], [2, -1, 0], [0, 1, 0], [-1, 2, 2], [0, 0, 1]])
    assert order_of(lora_ops.route(slots, 3), 6, 3).tolist() == [4, 5, 1, 3, 2, 0]


def test_a_foreign_routing_names_no_row_outside_the_batch():
    routing = torch.tensor([99, -7]).int().repeat(200)[: len(lora_ops.route(torch.zeros(5).int(), 3))]
    assert set(order_of(routing, 5, 3).tolist()) <= set(range(5))


@pytest.mark.parametrize("room", [Room(0, 9, True), Room(2, 1, False), Room(2, 3, True), Room(4, 99, False)])
@pytest.mark.parametrize("slots", [[0], range(7)])
def test_a_shrink_gives_the_same_hidden_in_any_room(device, room, slots):
    layer = make_layer(device, cycle(40, *slots), num_slots=7)
    batch, config = batch_of(Steps(), layer.routing, 40, layer.adapters.a), Config(16, 16, 32, 1, 4, 2, 1, 16)

    def prepare(builder, x, a, batch, given_room):
        hidden = new_hidden(builder, x, a, batch, config, is_zeroed=True)
        prepare_shrink(builder, hidden, x, a, batch, config, room=given_room)
        return hidden

    found = [
        launch_once(prepare, layer.x, layer.adapters.a, batch, given_room) for given_room in (None, room)
    ]
    assert found[0].abs().sum(-1).all()
    assert_same_bits(*found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_shrink_scales_hidden_after_rounding_it(device, dtype):
    """So the persistent GEMM has the bits of an expand that scales hidden itself."""
    layer = make_layer(device, cycle(40, 0, 1, 2), rank=16, ranks=[16, 5, 9], dtype=dtype)
    a, _, scaling, ranks = layer.adapters
    scaling.copy_(torch.tensor([0.3, -0.7, 3.1]))
    batch, config = (
        batch_of(Steps(), layer.routing, 40, a, scaling, ranks),
        Config(16, 16, 32, 1, 4, 2, 1, 16),
    )

    def prepare(builder, x, a, batch):
        hidden, scaled = (new_hidden(builder, x, a, batch, config, is_zeroed=True) for _ in range(2))
        prepare_shrink(builder, hidden, x, a, batch, config, scaled=scaled)
        return hidden, scaled

    hidden, scaled = launch_once(prepare, layer.x, a, batch)
    factors = scaling.clamp(-1, 1) if dtype == torch.float16 else scaling  # there B takes the rest
    assert hidden.abs().sum(-1).all()
    assert torch.equal(scaled, (hidden.float() * factors[layer.slots, None]).to(dtype))


@pytest.mark.parametrize(("blend", "fits"), [(1, True), (2, False)])
def test_the_shrink_of_a_blend_needs_room_for_each_adapters_rows(blend, fits):
    """On its 8 spare multiprocessors, a blend's shrink would outlast the GEMM's last wave."""
    shape, target = Shape(2048, 14336, (4096,), 16, 2), Target(132, 227 * 1024, True, True, True)
    plan = PersistentLinear.completed(Plan(PersistentLinear), shape, target)
    room = strategy._room(shape, blend, plan, target)
    assert (room.programs * room.turns * plan.shrink.block_size_m >= blend * shape.rows) == fits


@pytest.mark.parametrize(("inputs", "width"), [(13824, 5120), (18944, 3584), (8192, 10240)])
def test_sizes_that_round_alike_share_the_shrinks_constants(inputs, width):
    target = Target(132, 227 * 1024, True, True, True)
    for rows in range(257, 4097, 64):
        shape = Shape(rows, inputs, (width,), 16, 2)
        plan = PersistentLinear.completed(Plan(PersistentLinear), shape.rounded(), target)
        exact, rounded = (strategy._room(size, 1, plan, target) for size in (shape, shape.rounded()))
        assert exact.must_start_together == rounded.must_start_together


def test_many_short_tiles_do_not_fit_on_a_few_spare_multiprocessors():
    """On 4 of them, the shrink of 16 adapters over 448 rows outlasts the GEMM by half."""
    shape, target = Shape(448, 14336, (4096,), 16, 2), Target(132, 227 * 1024, True, True, True)
    plan = PersistentLinear.completed(Plan(PersistentLinear), shape.rounded(), target)
    room = strategy._room(shape, 1, plan, target)
    assert 8 <= room.programs // plan.shrink.split * room.turns < 16


@pytest.mark.parametrize(
    ("rows", "width", "takes_over"),
    [(209, 256 * 132, True), (208, 256 * 132, False), (256, 256 * 132 + 8, False), (256, 128 * 132, False)],
)
def test_it_takes_over_a_wide_layer_of_up_to_two_waves(rows, width, takes_over):
    shape, target = Shape(rows, 4096, (width,), 16, 2), Target(132, 227 * 1024, True, True, True)
    assert PersistentLinear.takes_over(shape, target) == takes_over


@pytest.fixture(params=[pytest.param(width, marks=pytest.mark.gpu) for width in (128, 256)])
def persistent(request):
    """`linear` takes the persistent GEMM at every size. It sorts the rows of more than two adapters."""
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    shrink = Config(split=4 if request.param == 128 else 1)
    given_plan = Plan(PersistentLinear, shrink, main=Config(block_size_n=request.param))

    def plan(query):
        assert not query.excluded
        return PersistentLinear.completed(given_plan, query.call.shape.rounded(), query.target)

    with patched(lookup, "plan", plan), patched(strategy, "_most_unsorted", return_value=2):
        yield


LAYERS = {
    "ragged": dict(inputs=520, widths=[300, 12, 8, 400], rank=24, ranks=[24, 0, 5, 17, 9], biased=True),
    "one step": dict(inputs=8, widths=[2048], rank=3, scaled=False),
    "tall ranks": dict(
        inputs=1024, widths=[512, 256], rank=136, ranks=[136, 64, 33, 1, 500], dtype=torch.float16
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_any_rows_in_any_order(persistent, name):
    for rows in (1, 127, 129, 700, 2100, 9001):
        interleaved, in_runs = cycle(rows, 0, -1, 2, 3, 4, 1, 9), [row * 7 // rows - 1 for row in range(rows)]
        for slots in (interleaved, in_runs, [-1] * rows):
            assert_right(make_layer("cuda", slots, num_slots=5, **LAYERS[name]), "linear")


def test_a_different_adapter_on_every_row(persistent):
    assert_right(make_layer("cuda", cycle(1500, *range(1024)), 64, [256], 8, 1024), "linear")


@pytest.mark.parametrize("routed", [300, 700, 900])
def test_a_fixed_routing_of_fewer_rows_or_of_more(persistent, routed):
    slots, routing = cycle(routed, 2, -1, 0, 1, 1), new_fixed_routing(900, 3, "cuda")
    route_into(routing, torch.tensor(slots, device="cuda"))
    layer = make_layer("cuda", [*slots, *[-1] * 700][:700], 64, [256])
    assert_same_bits(with_routing(layer, routing).run("linear"), layer.run("linear"))


def test_an_x_that_cannot_be_gathered_keeps_its_order(persistent):
    for rows in (70, 700):
        layer = make_layer("cuda", cycle(rows, 0, -1, 2), 67, [264])
        x, weight = (F.pad(matrix, (0, 5), value=torch.nan)[:, :67] for matrix in (layer.x, layer.weight))
        assert_right(layer.replace(x=x, weight=weight), "linear")


def test_a_transposed_weight_and_b(persistent):
    layer = make_layer("cuda", cycle(5000, 0, -1, 2), 200, [520, 264])
    b = [matrix.mT.contiguous().mT for matrix in layer.adapters.b]
    assert_right(
        layer.replace(weight=relaid(layer.weight, "transposed"), adapters=layer.adapters._replace(b=b)),
        "linear",
    )


@pytest.mark.parametrize("scales", [None, "channel", "block"])
def test_rows_are_isolated_from_every_nan(persistent, scales):
    """In a neighbour's x, A, B or scaling, and past a row's own rank."""
    layer = make_layer(
        "cuda", cycle(4500, 0, -1, 2, 3, 4, 1, 5), 272, [304, 720], 16, 6, ranks=[16, 0, 5, 9, 16, 16]
    )
    layer = in_fp8(layer, scales) if scales else layer
    clean, idle = layer.run("linear"), layer.replace(slots=torch.full_like(layer.slots, -1)).run("linear")
    assert_right_in_fp8(layer, clean) if scales else assert_right(layer, "linear", clean)
    a, b, scaling, _ = layer.adapters
    for slice_a, slice_b in zip(a, b, strict=True):
        slice_a[1], slice_b[1], slice_a[2, 5:], slice_b[2, :, 5:] = torch.nan, torch.nan, torch.nan, torch.inf
        slice_a[4] = torch.nan
    b[1][3, 700, 2], scaling[5], layer.x[7] = torch.inf, torch.nan, torch.nan
    y = layer.run("linear")
    is_spoilt = (layer.slots >= 3).index_fill(0, torch.tensor(7, device="cuda"), True)
    assert_same_bits(y[~is_spoilt], clean[~is_spoilt])
    assert not y[is_spoilt, 1004].isfinite().any()
    assert_same_bits(y[~layer.has_adapter()], idle[~layer.has_adapter()])


def test_a_row_has_the_same_bits_in_any_tile_and_company(persistent):
    layer = make_layer(
        "cuda", cycle(4500, 0, -1, 2, 3, 4, 1, 5), 272, [304, 720], 16, 6, ranks=[16, 0, 5, 9, 16, 16]
    )
    order, y = layer.slots.argsort(), layer.run("linear")
    for _ in range(20):
        assert_same_bits(layer.replace(x=layer.x[order], slots=layer.slots[order]).run("linear"), y[order])


def test_a_nan_in_a_later_stage_spoils_only_its_owners(persistent):
    layer = make_layer("cuda", cycle(600, *range(40)), 64, [256], 16, 40)
    clean, spoiled = layer.run("linear"), torch.tensor([5, 6, 31], device="cuda")
    layer.adapters.b[0][spoiled, 100, 3] = torch.nan
    y, is_owner = layer.run("linear"), torch.isin(layer.slots, spoiled)
    assert_same_bits(y[~is_owner], clean[~is_owner])
    assert y[is_owner, 100].isnan().all()


@pytest.mark.parametrize("rows", [1, 70, 300, 20000])
def test_a_nan_in_b_stays_with_one_row_in_any_tile(persistent, rows):
    """The last row is in the overlap of two tiles, and in a program's last tile."""
    layer = make_layer("cuda", [*cycle(rows - 1, 0, -1, 2), 1], 64, [256, 264], 24, ranks=[24, 24, 7])
    clean = layer.run("linear")
    layer.adapters.b[1][1, 263, 23] = -torch.inf
    for _ in range(10):
        y = layer.run("linear")
        assert_same_bits(y[:-1], clean[:-1])
        assert y[-1, -1].isnan()


def claiming_layer(inputs, widths):
    """With 2,048 outputs or more, its tiles are claimed: there are more than two waves and 64 chunks."""
    return make_layer("cuda", [*cycle(300, *range(1, 70)), *[0] * 4300], inputs, widths, 16, 70)


@pytest.mark.parametrize(
    ("inputs", "width", "scales"),
    [(72, 2048, None), (72, 2344, None), (272, 2352, "channel"), (272, 2352, "block")],
)
def test_claimed_tiles_cover_y_also_in_a_careful_pass(persistent, inputs, width, scales):
    layer = claiming_layer(inputs, [width])
    layer = in_fp8(layer, scales) if scales else layer
    clean, is_owner = layer.run("linear"), layer.slots == 40
    assert_right_in_fp8(layer, clean) if scales else assert_right(layer, "linear", clean)
    layer.adapters.b[0][40, ::100, 3] = torch.nan
    for _ in range(10):
        y = layer.run("linear")
        assert_same_bits(y[~is_owner], clean[~is_owner])
        assert y[is_owner, ::100].isnan().all()


def test_a_graph_claims_its_tiles_or_not_as_each_batch_needs(persistent):
    layer = claiming_layer(72, [2344])
    layer.run("linear")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer.run("linear")
    for adapters in (70, 70, 2, 70, 64, 65):
        layer.slots.random_(-1, adapters), layer.x.normal_(), y.fill_(torch.nan)
        graph.replay()
        assert_right(layer, "linear", y)


def test_two_streams_claim_their_own_tiles(persistent):
    first = claiming_layer(72, [2344])
    layers = [first, first.replace(x=-first.x, slots=first.slots.flip(0))]
    expected, streams, found = [layer.run("linear") for layer in layers], [], []
    for _ in layers:
        streams.append(stream := torch.cuda.Stream())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that both have all their calls queued
    for layer, stream in list(zip(layers, streams, strict=True)) * 10:
        with torch.cuda.stream(stream):
            found.append(layer.run("linear"))
    torch.cuda.synchronize()
    for y, alone in zip(found, expected * 10, strict=True):
        assert_same_bits(y, alone)


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [[520], [520, 264]])
def test_the_input_gradient_claims_its_tiles(widths):
    layer = claiming_layer(2560, widths)
    assert_close_gradients(layer, "linear", gradients(layer, "linear"))


def test_rows_of_nan_that_cause_a_careful_pass_change_no_other_row(persistent):
    layer = make_layer("cuda", [row // 300 for row in range(900)], 64, [520])
    clean = layer.run("linear")
    layer.x[:200] = torch.nan
    y = layer.run("linear")
    assert y[:200].isnan().all()
    assert_same_bits(y[200:], clean[200:])


@pytest.mark.parametrize("in_runs", [False, True])
def test_a_blend_of_three_at_the_highest_rank(persistent, in_runs):
    layer = make_layer("cuda", [0] * 400, 64, [136, 256], 512, 4, ranks=[512, 0, 17, 500])
    first = torch.arange(400, device="cuda")
    slots = (first // 100 if in_runs else first % 4)[:, None] + torch.tensor([-1, 0, 0], device="cuda")
    assert_right(layer.replace(slots=slots, weights=torch.rand(400, 3, device="cuda")), "linear")


def test_a_row_has_the_same_bits_however_many_share_its_adapter(persistent):
    """That decides the height of the shrink's loop, and whether the rows are sorted."""
    layer = make_layer("cuda", [0] * 700, 1040, [256], 16, 40)
    expected = layer.run("linear")
    for count in (1, 16, 17, 32, 33):
        slots = torch.tensor([0] * count + cycle(700 - count, *range(1, 40)), device="cuda")
        assert_same_bits(layer.replace(slots=slots).run("linear")[:count], expected[:count])


def test_float16_is_scaled_without_overflow(persistent):
    layer = make_layer("cuda", cycle(300, 0, 1, 2), 64, [128], dtype=torch.float16)
    a, b, scaling, _ = layer.adapters
    a[0].mul_(2000), b[0].div_(2000), scaling.copy_(torch.tensor([100, 0.01, -64]))
    assert_right(layer, "linear")


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "dtype"), [(4100, torch.bfloat16), (1024, torch.float16)])
def test_the_input_gradient(rows, dtype):
    layer = make_layer(
        "cuda", cycle(rows, 0, -1, 2, 1), 2040, [520, 264, 8], 24, dtype=dtype, ranks=[24, 0, 5]
    )
    assert_close_gradients(layer, "linear", gradients(layer, "linear"))


@pytest.mark.gpu
def test_explain_says_which_kernel_serves():
    layer, is_hopper = (
        make_layer("cuda", cycle(2048, 0), 512, [4096]),
        torch.cuda.get_device_capability()[0] == 9,
    )
    for x, is_ours in ((layer.x, is_hopper), (relaid(layer.x, "unaligned"), False)):
        steps = lora_ops.explain(lora_ops.linear, x, layer.weight, layer.adapters, layer.routing)
        assert [step["kernel"] for step in steps] == (
            ["shrink", "persistent"] if is_ours else ["pytorch", "shrink", "expand"]
        )


@pytest.mark.gpu
def test_layers_in_a_graph_see_each_others_results():
    layer = make_layer("cuda", cycle(2048, 0, -1, 2), 2048, [2048])

    def chain(wait):
        x, routing = layer.x, layer.routing
        for _ in range(6):
            x = lora_ops.linear(x, layer.weight, layer.adapters, routing)
            wait()
        return x

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain(lambda: None)
    for _ in range(10):
        layer.slots.random_(-1, 3), layer.x.normal_()
        graph.replay()
        assert_same_bits(y, chain(torch.cuda.synchronize))


def test_a_blend_is_isolated_from_a_neighbours_nan(persistent):
    layer = blended("cuda", 700, inputs=272, widths=[304, 720], biased=True)
    clean = layer.run("linear")
    assert_right(layer, "linear", clean)
    layer.adapters.b[1][2, 700, 2] = torch.nan
    y, is_spoilt = layer.run("linear"), ((layer.slots == 2) & (layer.weights != 0)).any(1)
    assert_same_bits(y[~is_spoilt], clean[~is_spoilt])
    assert y[is_spoilt, 1004].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 64])
def test_a_batch_that_is_long_enough_for_the_tallest_shrink(rank):
    slots = [0] * 9000 + [-1] * 70 + [2] * 7700 + cycle(100, 1, 0, 2)
    assert_right(make_layer("cuda", slots, 512, [256], rank=rank, ranks=[rank, 5, 16]), "linear")
