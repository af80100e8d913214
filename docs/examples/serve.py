"""Serves SmolLM2-135M-Instruct on localhost, with an adapter or a blend for each request.

    pip install '.[hf]'
    python docs/examples/serve.py shout=adapters/shout json=adapters/json
    curl localhost:8000 -d '{"prompt": "What do bees make?", "adapter": "shout"}'

smollm2.py makes those two adapters. Requests that overlap run in one batch.
"""

import argparse
import contextlib
import json
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import lora_ops

MAX_TOKENS = 1024  # of a prompt and its answer together
MAX_BODY_BYTES = 1 << 16


class Server(ThreadingHTTPServer):
    """Each connection has a thread, which adds its request to the manager and waits for the result."""

    request_queue_size = 128

    def __init__(self, port: int, manager: Any, tokenizer: Any) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.manager, self.tokenizer = manager, tokenizer
        self.waiting: dict[str, Future[Any]] = {}
        threading.Thread(target=self.hand_out_results, daemon=True).start()

    def hand_out_results(self) -> None:
        for result in self.manager:
            self.waiting.pop(result.request_id).set_result(result)
        while self.waiting:
            self.waiting.popitem()[1].set_exception(RuntimeError("the manager has stopped"))

    def answer(self, prompt: str, adapter: Any = None, max_new_tokens: int = 64) -> str:
        if not isinstance(prompt, str) or type(max_new_tokens) is not int:
            raise TypeError("prompt must be a string, and max_new_tokens an integer")
        messages = [{"role": "user", "content": prompt}]
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if not 0 < len(ids) < len(ids) + max_new_tokens <= MAX_TOKENS:
            raise ValueError(f"the prompt and the answer need a token each, and {MAX_TOKENS} at most in all")
        request_id = uuid.uuid4().hex
        future = self.waiting[request_id] = Future()
        try:
            # The request keeps this adapter until it ends. An unknown name raises here, in this thread.
            is_added = self.manager.add_request(ids, request_id, max_new_tokens, adapter_names=[adapter])
            if not is_added:
                raise RuntimeError("the manager has stopped")
            result = future.result()
        finally:
            self.waiting.pop(request_id, None)
        if result.error:
            raise RuntimeError(result.error)
        return self.tokenizer.decode(result.generated_tokens, skip_special_tokens=True)


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_POST(self) -> None:
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 < size <= MAX_BODY_BYTES:
                raise ValueError(f"the body must be a JSON object of at most {MAX_BODY_BYTES} bytes")
            self.reply(HTTPStatus.OK, text=self.server.answer(**json.loads(self.rfile.read(size))))
        except (TypeError, ValueError) as error:
            self.reply(HTTPStatus.BAD_REQUEST, error=str(error))
        except RuntimeError as error:
            self.reply(HTTPStatus.INTERNAL_SERVER_ERROR, error=str(error))

    def reply(self, status: HTTPStatus, **fields: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode() + b"\n")


@contextlib.contextmanager
def serving(arguments: Sequence[str] | None = None) -> Iterator[Server]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("adapters", nargs="*", metavar="NAME=SOURCE", help="a folder or a hub id")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--slots", type=int, default=8, help="requests for further adapters wait their turn")
    parser.add_argument("--max-rank", type=int, default=32)
    options = parser.parse_args(arguments)

    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    pool = lora_ops.attach(model, options.slots, options.max_rank)
    for name, _, source in (adapter.partition("=") for adapter in options.adapters):
        pool.load(name, source)
    with (
        model.continuous_batching_context_manager(
            GenerationConfig(do_sample=False, eos_token_id=tokenizer.eos_token_id),
            continuous_batching_config=ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512),
        ) as manager,
        Server(options.port, manager, tokenizer) as server,
    ):
        yield server


if __name__ == "__main__":
    with serving() as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Listening on http://localhost:{server.server_port}", flush=True)
        server.serve_forever()
