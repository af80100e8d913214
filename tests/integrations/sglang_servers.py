"""A whole SGLang server on the CPU, in processes of its own on localhost."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from tests.integrations.sglang_stand_ins import SGL_KERNEL

ROOT = Path(__file__).parents[2]
# Three slots, of which requests with no adapter take one, and steps that are shorter than the long prompts.
SETTINGS = dict(
    device="cpu", dtype="float16", attention_backend="torch_native", sampling_backend="pytorch",
    grammar_backend="none", context_length=96, max_total_tokens=512, chunked_prefill_size=32,
    max_running_requests=8, enable_lora=True, lora_backend="torch_native", max_device_loras=3,
    max_lora_rank=16,
)  # fmt: skip
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def environment(folder):
    """Puts the stand-ins where SGLang's processes find them, and returns their variables."""
    site = folder / "site"
    (record := site / "stand_ins-0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 0\n")
    entry_point = "stand_ins = tests.integrations.sglang_stand_ins:register"
    (record / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry_point}\n")
    (site / "sgl_kernel.py").write_text(SGL_KERNEL)
    return dict(
        PYTHONPATH=os.pathsep.join([str(site), str(ROOT), os.environ.get("PYTHONPATH", "")]),
        SGLANG_USE_CPU_ENGINE="1", SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK="1", SGLANG_HOST_IP="127.0.0.1",
        OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{folder}/store",
    )  # fmt: skip


class Server:
    def __init__(self, url, model, folder):
        self.url, self.model, self.log, self._seen = url, model, folder / "server.log", folder / "ops"
        self.admin_key = secrets.token_hex()  # for loading adapters and weights

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(self.url.rpartition(":")[2]))) == 0

    def post(self, path, **body):
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            session.headers["Authorization"] = f"Bearer {self.admin_key}"
            response = session.post(self.url + path, json=body, timeout=600)
        assert response.ok, response.text
        return response.json()

    def load(self, name, adapter=None):
        self.post("/load_lora_adapter", lora_name=name, lora_path=self.model.adapter(adapter or name))

    def check(self, batch, served_as=None, **tolerance):
        """Sends (adapter, prompt, new tokens) as one batch, and compares all logprobs with PEFT's."""
        names, prompts, lengths = zip(*batch, strict=True)
        sampling = [dict(temperature=0, max_new_tokens=length, ignore_eos=True) for length in lengths]
        answers = self.post(
            "/generate", input_ids=prompts, lora_path=served_as or names, return_logprob=True,
            logprob_start_len=0, sampling_params=sampling,
        )  # fmt: skip
        for name, tokens, answer in zip(names, prompts, answers, strict=True):
            steps = answer["meta_info"]["input_token_logprobs"] + answer["meta_info"]["output_token_logprobs"]
            # SGLang reports the vocabulary's last token as 0 in a prompt.
            logprobs, ids, _ = zip(*steps, strict=True)
            self.model.assert_served(name, [*tokens, *ids[len(tokens) :]], logprobs[1:], **tolerance)

    def ops_of(self, batch):
        """How often the workers call each of our ops."""
        self._seen.write_text("")
        self.check(batch)
        return Counter(self._seen.read_text().split())

    def plugins_lines(self):
        return [
            line.partition("lora-ops: ")[2]
            for line in self.log.read_text().splitlines()
            if "lora-ops: " in line
        ]


def _flags(settings):
    for name, value in settings.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield from map(str, value if isinstance(value, list) else [value])


@contextmanager
def served(model, folder, adapters, variables=(), **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", model, folder)
    ours = dict(
        model_path=model.folder, host="127.0.0.1", port=port, skip_server_warmup=True,
        admin_api_key=server.admin_key,
        lora_target_modules=TARGETS, lora_paths=[f"{name}={model.adapter(name)}" for name in adapters],
    )  # fmt: skip
    command = [sys.executable, "-m", "sglang.launch_server", *_flags(SETTINGS | ours | settings)]
    variables = (
        environment(folder) | dict(LORA_OPS_SGLANG="1", OPS_SEEN=str(folder / "ops")) | dict(variables)
    )
    with (
        server.log.open("w") as log,
        subprocess.Popen(
            command, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 900
            while "Uvicorn running" not in server.log.read_text() or not server.is_listening():
                assert process.poll() is None, server.log.read_text()[-5000:]
                assert time.monotonic() < deadline, server.log.read_text()
                time.sleep(0.5)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the workers that it has started
