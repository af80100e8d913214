"""docs/examples/serve.py, over HTTP on localhost."""

import http.client
import json
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.integrations.words import tokenizer
from tests.pool.models import llama, save_adapter, with_peft

EXAMPLE = Path(__file__).parents[2] / "docs/examples/serve.py"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base, folder = llama(), tmp_path_factory.mktemp("served")
    base.save_pretrained(folder / "base")
    tokenizer(chat_template="{{ messages[0].content }}").save_pretrained(folder / "base")
    for name in "abc":
        save_adapter(base, folder / name, target_modules="all-linear")
    return folder


@pytest.fixture(scope="module")
def post(folder):
    def post(body):
        connection = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=120)
        connection.request("POST", "/", body if isinstance(body, str) else json.dumps(body))
        with connection.getresponse() as response:
            return response.status, json.load(response)

    arguments = [f"{name}={folder / name}" for name in "abc"]
    arguments += ["--model", str(folder / "base"), "--port", "0", "--slots", "2"]
    with runpy.run_path(str(EXAMPLE))["serving"](arguments) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield post
        server.shutdown()


def test_concurrent_requests_for_more_adapters_than_slots_get_pefts_texts(post, folder):
    texts = {}
    for name in [*"abc", None]:
        model = with_peft(llama(), name and folder / name)
        ids = model.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=6, eos_token_id=2)
        texts[name] = tokenizer().decode(ids[0, 3:], skip_special_tokens=True)
    assert len(set(texts.values())) == 4
    cases = [*texts.items(), ({"a": 0, "b": 1}, texts["b"])] * 3
    with ThreadPoolExecutor(len(cases)) as threads:
        replies = threads.map(
            post, [dict(prompt="5 6 7", adapter=entry, max_new_tokens=6) for entry, _ in cases]
        )
    assert list(replies) == [(200, {"text": text}) for _, text in cases]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompt": "5", "adapter": "d"}, "no adapter is named 'd'"),
        ({"prompt": "5", "adapter": dict.fromkeys("abc", 1)}, "num_slots is 2"),
        ({"prompt": "5", "max_new_tokens": 5000}, "1024 at most"),
        ({"prompt": 5}, "must be a string"),
        ({}, "'prompt'"),
        ("{", "Expecting"),
    ],
)
def test_a_bad_request_is_told_why_and_the_server_goes_on(post, body, message):
    status, reply = post(body)
    assert (status, message in reply["error"]) == (400, True)
    assert post({"prompt": "5", "max_new_tokens": 1})[0] == 200
