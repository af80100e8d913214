"""A whole vLLM engine on the CPU, in a process of its own: offline, or as `vllm serve` on localhost."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import requests

ROOT = Path(__file__).parents[2]
# Two slots for more adapters than that, and steps that are shorter than the long prompts.
SETTINGS = dict(
    worker_cls="tests.integrations.vllm_worker.Worker", dtype="float16", max_model_len=96, block_size=16,
    max_num_seqs=4, max_num_batched_tokens=32, kv_cache_memory_bytes=1 << 20, gpu_memory_utilization=0.01,
    enable_lora=True, max_loras=2, max_lora_rank=16, enable_prefix_caching=True,
    compilation_config=dict(custom_ops=["none"]), kernel_config=dict(enable_jit_warmup=False),
)  # fmt: skip
_llm = None


def _environment(folder):
    return dict(
        LORA_OPS_VLLM="1", VLLM_CACHE_ROOT=str(folder / "cache"), VLLM_CPU_OMP_THREADS_BIND="nobind",
        OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1",
        PYTHONPATH=os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    )  # fmt: skip


class Request(NamedTuple):
    adapter: str | None
    prompt: list[int]
    new_tokens: int = 3
    image: object = None


class Answer(NamedTuple):
    tokens: list[int]  # with the prompt
    logprobs: list[float]  # of the last tokens
    cached_tokens: int


def _start(folder, log, environment, settings):
    global _llm
    os.environ.update(environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    with open(log, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    from vllm import LLM

    _llm = LLM(folder, **settings)


def _generate(batch, adapters, scores_prompts):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    asked = dict(temperature=0, logprobs=0, prompt_logprobs=0 if scores_prompts else None)
    outputs = _llm.generate(
        [
            dict(prompt_token_ids=one.prompt)
            | (dict(multi_modal_data=dict(image=one.image)) if one.image else {})
            for one in batch
        ],
        [SamplingParams(max_tokens=request.new_tokens, **asked) for request in batch],
        lora_request=[adapter and LoRARequest(*adapter) for adapter in adapters],
        use_tqdm=False,
    )
    answers = []
    for output in outputs:
        tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids]
        steps = [*(output.prompt_logprobs or [None])[1:], *output.outputs[0].logprobs]
        logprobs = [step[token].logprob for step, token in zip(steps, tokens[-len(steps) :], strict=True)]
        answers.append(Answer(tokens, logprobs, output.num_cached_tokens))
    return answers


def _call(method, *args, **kwargs):
    return getattr(_llm, method)(*args, **kwargs)


def _stop():
    if _llm is not None:
        _llm.llm_engine.engine_core.shutdown()


class Offline:
    def __init__(self, process, model, log):
        self._process, self.model, self.log = process, model, log
        self._adapters = {
            name: (name, index, model.adapter(name)) for index, name in enumerate(model.adapters, 1)
        }

    def call(self, method, *args, **kwargs):
        """A method of `LLM`."""
        return self._process.submit(_call, method, *args, **kwargs).result()

    def generate(self, batch, scores_prompts=False):
        adapters = [request.adapter and self._adapters[request.adapter] for request in batch]
        return self._process.submit(_generate, batch, adapters, scores_prompts).result()

    def check(self, batch, scores_prompts=False, **tolerance):
        """Compares the answers with PEFT's, and returns them."""
        answers = self.generate(batch, scores_prompts)
        for request, answer in zip(batch, answers, strict=True):
            inputs = self.model.image_inputs(request.image) if request.image else {}
            self.model.assert_served(request.adapter, answer.tokens, answer.logprobs, **tolerance, **inputs)
        return answers

    def reload(self, model):
        """Its base weights. All models of a family have the same adapters."""
        self.call("collective_rpc", "reload_weights", kwargs=dict(weights_path=model.folder_to_reload()))
        self.call("reset_prefix_cache")
        self.model = model

    def ops_of(self, batch):
        """How often the first worker calls each of our ops."""
        self.call("collective_rpc", "watch_ops")
        self.generate(batch)
        return self.call("collective_rpc", "ops_seen")[0]


@contextmanager
def offline(model, folder, environment=(), **settings):
    log = folder / "engine.log"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            environment = _environment(folder) | dict(environment)
            process.submit(_start, model.folder, log, environment, SETTINGS | settings).result()
            yield Offline(process, model, log)
        finally:
            process.submit(_stop).result()


class Server(NamedTuple):
    url: str
    log: Path

    def request(self, path, body=None):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.request("POST" if body else "GET", self.url + path, json=body, timeout=600)


def _flags(settings):
    for name, value in settings.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield json.dumps(value) if isinstance(value, dict) else str(value)


@contextmanager
def served(model, folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", folder / "server.log")
    settings = SETTINGS | dict(host="127.0.0.1", port=port, served_model_name="base")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model.folder]
    command += [*_flags(settings), *arguments]
    environment = os.environ | _environment(folder) | dict(VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
    with (
        server.log.open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            deadline = time.monotonic() + 900
            while "Application startup complete" not in server.log.read_text():
                assert process.poll() is None, server.log.read_text()
                assert time.monotonic() < deadline, server.log.read_text()
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()
