"""Threads, tasks and generators never get one another's adapters."""

import asyncio
import contextlib
import contextvars
import copy
import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import lora_ops
from lora_ops.pool.choice import table
from lora_ops.pool.choice.blocks import Block
from tests.pool.choice.test_paging import WIDTH, Served
from tests.pool.models import llama, tokens, with_peft
from tests.support.back_ends import DEVICES

PATIENCE = 60
NO_BLOCK = "has a pool.use open, and this code is in none"


def serving(names, num_slots=3, device="cpu"):
    served = Served(num_slots, device)
    for number, name in enumerate(names, 1):
        served.load(name, number)
    return served


def test_tasks_keep_their_adapters_in_blocks_and_decorated_functions():
    served = serving("abc")

    async def check(name):
        for _ in range(2):
            await asyncio.sleep(0)
            served.check([name])
        await asyncio.to_thread(served.check, [name])

    async def in_block(name):
        with served.pool.use(name):
            await asyncio.gather(check(name), check(name))

    @served.pool.use("c")
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            served.check(["c"])
            yield

    async def consume():
        return [item async for item in stream()]

    async def requests():
        decorated = served.pool.use("b")(check)
        return await asyncio.gather(in_block("a"), in_block(None), decorated("b"), decorated("b"), consume())

    assert len(asyncio.run(requests())[-1]) == 2
    served.check([None])


@pytest.mark.parametrize("is_another_open", [False, True])
def test_a_task_that_outlives_its_block_takes_neither_another_nor_the_base(is_another_open):
    served = serving("ab")

    async def late():
        served.call()

    async def requests():
        with served.pool.use("a"):
            task = asyncio.create_task(late())
        with served.pool.use("b") if is_another_open else contextlib.nullcontext():
            await task

    with pytest.raises(RuntimeError, match=r"started in a pool\.use that has ended"):
        asyncio.run(requests())


def test_a_thread_with_no_block_never_follows_another():
    served = serving("ab")
    with ThreadPoolExecutor(1) as thread:
        with served.pool.use("a"):
            with pytest.raises(RuntimeError, match=rf"{NO_BLOCK}.*pool\.use\(name\)\(model\.generate\)"):
                thread.submit(served.call).result()
            thread.submit(served.pool.use("b")(served.check), ["b"]).result()
            assert torch.equal(
                thread.submit(served.call, adapter_names=[None]).result(), served.expected([None])
            )
        thread.submit(served.check, [None]).result()


def test_a_task_with_no_block_never_follows_another():
    served = serving("a")

    async def bare():
        served.call()

    async def requests():
        task = asyncio.create_task(bare())
        with served.pool.use("a"):
            await task

    with pytest.raises(RuntimeError, match=NO_BLOCK):
        asyncio.run(requests())


def test_a_chain_of_tasks_keeps_no_ended_blocks():
    """As on a connection that is kept alive, where each request's task starts the next."""
    served = serving("ab")

    async def request(left, done):
        with served.pool.use("ab"[left % 2]):
            served.check(["ab"[left % 2]])
            if left:
                asyncio.ensure_future(request(left - 1, done))  # noqa: RUF006
                await asyncio.sleep(0)
            else:
                gc.collect()
                done.set_result(sum(type(live) is Block for live in gc.get_objects()))

    async def blocks_after(requests):
        await request(requests, done := asyncio.Future())
        return await asyncio.wait_for(done, PATIENCE)

    assert asyncio.run(blocks_after(40)) <= asyncio.run(blocks_after(8))


class Wrapped(contextlib.ExitStack):
    """A context manager of the user's, with a block inside it."""

    def __init__(self, block):
        super().__init__()
        self.enter_context(block)


@contextlib.contextmanager
def managed(block):
    with block:
        yield


def test_one_thread_enters_blocks_for_several_requests():
    """As a web framework runs a dependency that yields: each step in a copy of the request's context."""
    served = serving("ab")
    blocks = [managed(served.pool.use(name)) for name in "ab"]
    for block in blocks:
        contextvars.copy_context().run(block.__enter__)
    with pytest.raises(RuntimeError, match=NO_BLOCK):
        served.call()
    for block in blocks:
        contextvars.copy_context().run(block.__exit__, None, None, None)
    served.check([None])


def test_a_block_that_another_thread_ends_leaves_nothing():
    served = serving("a")
    block = served.pool.use("a")
    block.__enter__()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(block.__exit__).result()
    served.check([None])


def test_functions_that_a_generator_calls_hand_on_their_blocks():
    served = serving("abc")

    async def answer(name):
        with served.pool.use(name):
            await asyncio.sleep(0)
            served.check([name])
            await asyncio.to_thread(served.check, [name])

    async def stream(name):
        yield await answer(name)

    async def requests():
        await asyncio.gather(anext(stream("a")), anext(stream("b")), answer("c"), answer(None))

    def with_a_streamer(name):
        with served.pool.use(name), ThreadPoolExecutor(1) as thread:
            thread.submit(contextvars.copy_context().run, served.check, [name]).result()

    next(asyncio.run(requests()) for _ in range(1))
    with served.pool.use("c"):
        next(with_a_streamer(name) for name in "a")


@pytest.mark.parametrize("wrap", [lambda block: block, managed, Wrapped], ids=["with", "managed", "wrapped"])
def test_generators_hold_their_blocks_across_yield(wrap):
    served = serving("ab")

    def stream(name):
        with wrap(served.pool.use(name)):
            while True:
                yield served.call()

    streams = {name: stream(name) for name in "ab"}
    for name in "abab":
        assert torch.equal(next(streams[name]), served.expected([name]))
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(next, streams["a"]).result(), served.expected(["a"]))
        assert NO_BLOCK in str(thread.submit(contextvars.copy_context().run, served.call).exception())
    with pytest.raises(RuntimeError, match=NO_BLOCK):
        served.call()
    for stream in streams.values():
        stream.close()
    served.check([None])


def test_blocks_that_close_out_of_order_raise_and_leave_nothing():
    served = serving("ab")
    outer, inner = served.pool.use("a"), served.pool.use("b")
    outer.__enter__()
    inner.__enter__()
    with pytest.raises(RuntimeError, match="ended before one that was entered inside it"):
        outer.__exit__(None, None, None)
    served.check(["b"])
    inner.__exit__(None, None, None)
    served.check([None])


def test_a_copy_made_inside_a_block_is_outside_it():
    served = serving("a")
    with served.pool.use("a"):
        twin = copy.deepcopy(served)
        twin.check([None])
        twin.serve(["a"])


@pytest.mark.parametrize("device", DEVICES)
def test_overlapping_generate_calls_keep_their_adapters_through_a_load(model, base, sql, chat, device):
    pool, ids = lora_ops.attach(model.to(device), 3, 8), tokens(1)
    pool.load("a", sql)
    pool.load("b", chat)
    each_step = threading.Barrier(2, lambda: pool.load("a", chat), PATIENCE)

    def in_step(_, scores):
        each_step.wait()
        return scores

    def request(name):
        with pool.use(name):
            return model.generate(ids.to(device), max_new_tokens=4, logits_processor=[in_step]).cpu()

    with ThreadPoolExecutor(2) as threads:
        came = list(threads.map(request, "ab"))
    expected = [with_peft(base, saved).generate(input_ids=ids, max_new_tokens=4) for saved in (sql, chat)]
    assert not torch.equal(*expected)
    torch.testing.assert_close(came, expected)
    assert torch.equal(
        model.generate(ids.to(device), adapter_names=["a"], max_new_tokens=4).cpu(), expected[1]
    )


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("num_slots", [1, 2])
def test_a_load_before_or_during_backward_leaves_its_gradients_or_raises(num_slots, is_trained):
    for is_during in (False, True):
        served, x = serving("a", num_slots), torch.ones(1, 1, WIDTH, requires_grad=True)
        if is_trained:
            served.pool.parameters("a")
        (expected,) = torch.autograd.grad(served.layers(x, adapter_names=["a"]).sum(), x)
        y = served.layers(x, adapter_names=["a"])
        if is_during:
            y.register_hook(lambda _, served=served: served.load("a", 5))
        else:
            served.load("a", 5)
        if num_slots == 2 and not is_trained:
            assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
        else:
            with contextlib.suppress(RuntimeError):
                assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)


@pytest.mark.parametrize("device", DEVICES)
def test_threads_that_run_freely_beside_loads(device):
    served, is_done = serving("abcdefgh", 8, device), threading.Event()

    def requests(seed):
        choose = random.Random(seed)
        stream = torch.cuda.stream(torch.cuda.Stream() if seed % 2 else None) if device != "cpu" else None
        with stream or contextlib.nullcontext():
            for _ in range(40):
                names = choose.choices([*"abcdefgh", "i", "j", None], k=2)
                with served.pool.use(names):
                    assert torch.equal(served.call(2), served.expected(names))

    def loads():
        while not is_done.is_set():
            served.load("j", 10)

    served.load("i", 9)
    served.load("j", 10)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        loader = threads.submit(loads)
        try:
            list(threads.map(requests, range(3)))
        finally:
            is_done.set()
            sys.setswitchinterval(interval)
        loader.result()


def test_entering_a_block_does_not_look_at_the_other_adapters():
    def steps(count):
        served, events = Served(count), []
        for name in range(count):
            served.pool.create(str(name), 1)
        sys.setprofile(lambda *event: events.append(event[1]))
        with served.pool.use("0"):
            sys.setprofile(None)
        return len(events)

    assert steps(1000) < steps(2) + 100


def test_entering_a_block_runs_no_python_for_each_trainable_tensor(monkeypatch):
    monkeypatch.setattr(table, "_are_links_traced", False)

    def calls(layers):
        pool, events = lora_ops.attach(llama(layers=layers), 1, 1), []
        for name in "ab":
            pool.create(name, 1)
        for name in "aab":
            sys.setprofile(lambda *event: events.append(event[1]))
            with pool.use(name):
                sys.setprofile(None)
        return events.count("call")

    calls(1)
    assert calls(8) <= calls(1) + 20


class Worker:
    """A thread that does one thing at a time when it is told to, and can stop between two layers."""

    def __init__(self):
        self.thread, self.blocks, self.call = ThreadPoolExecutor(1), [], None

    def do(self, function, *args):
        return self.thread.submit(function, *args).result(PATIENCE)


NAMES = st.lists(st.sampled_from([*"abcd", None]), min_size=1, max_size=2)
WORKERS = st.integers(0, 2)


class Server(RuleBasedStateMachine):
    """A call gives what its names meant when it began. It is refused only for a cause that we can see."""

    SLOTS = 3

    def __init__(self):
        super().__init__()
        self.served, self.workers = serving("abcd", self.SLOTS), [Worker() for _ in range(3)]
        self.pool, self.loads = self.served.pool, 4

    def held(self, *more):
        """The adapters' numbers in the open blocks, the running calls and these names."""
        names = [name for worker in self.workers for _, chosen in worker.blocks for name in chosen]
        running = {number for worker in self.workers if worker.call for number in worker.call[3]}
        return {*map(self.served.numbers.get, [*names, *more]), *running} - {0}

    def assert_refusable(self, error, names):
        is_unknown = None in self.held(*names)
        assert ("no adapter is named" if is_unknown else "num_slots") in str(error)
        assert is_unknown or len(self.held(*names)) > self.SLOTS

    @rule(name=st.sampled_from("abcd"))
    def load(self, name):
        self.loads += 1
        self.served.load(name, self.loads)

    @rule(name=st.sampled_from("abcd"))
    def unload(self, name):
        if name not in self.served.numbers or self.served.numbers[name] in self.held():
            with pytest.raises(ValueError, match=r"cannot unload|no adapter is named"):
                self.pool.unload(name)
        else:
            self.pool.unload(name)
            del self.served.numbers[name]

    @rule(index=WORKERS, names=NAMES)
    def enter(self, index, names):
        worker, block = self.workers[index], self.pool.use(names)
        if not worker.call:
            try:
                worker.do(block.__enter__)
                worker.blocks.append((block, names))
            except ValueError as error:
                self.assert_refusable(error, names)

    @rule(index=WORKERS)
    def leave(self, index):
        worker = self.workers[index]
        if worker.blocks and not worker.call:
            worker.do(worker.blocks.pop()[0].__exit__)

    @rule(index=WORKERS, adapter_names=st.none() | NAMES)
    def begin_call(self, index, adapter_names):
        worker, has_stopped, may_go = self.workers[index], threading.Event(), threading.Event()
        if worker.call:
            return
        names = adapter_names or (worker.blocks[-1][1] if worker.blocks else [None])

        def between():
            has_stopped.set()
            may_go.wait(PATIENCE)

        call = worker.thread.submit(
            self.served.call, len(names), between=between, adapter_names=adapter_names
        )
        call.add_done_callback(lambda _: has_stopped.set())
        has_stopped.wait(PATIENCE)
        if adapter_names is None and not worker.blocks and any(other.blocks for other in self.workers):
            may_go.set()
            assert NO_BLOCK in str(call.exception())
        elif call.done():
            self.assert_refusable(call.exception(), names)
        else:
            worker.call = (
                call,
                may_go,
                self.served.expected(names),
                [self.served.numbers[name] for name in names],
            )

    @precondition(lambda self: any(worker.call for worker in self.workers))
    @rule(index=WORKERS)
    def end_call(self, index):
        running = [worker for worker in self.workers if worker.call]
        worker = running[index % len(running)]
        (call, may_go, expected, _), worker.call = worker.call, None
        may_go.set()
        assert torch.equal(call.result(PATIENCE), expected)

    @invariant()
    def names_are_those_loaded(self):
        assert {None, *self.pool.names()} == set(self.served.numbers)

    def teardown(self):
        while any(worker.call for worker in self.workers):
            self.end_call(0)
        for index, worker in enumerate(self.workers):
            while worker.blocks:
                self.leave(index)
            worker.thread.shutdown()
        self.served.serve([None, *self.pool.names()[: self.SLOTS]])
        self.pool.detach()


TestServer = Server.TestCase
TestServer.settings = settings(max_examples=3 * settings().max_examples, stateful_step_count=60)
