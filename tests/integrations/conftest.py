import os

import pytest

from lora_ops.integrations.vllm import ops
from tests.support.back_ends import BACK_ENDS, running_on

# Wherever vLLM is installed, it reports nothing and stays on this machine.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")


@pytest.fixture(params=BACK_ENDS)
def device(request, monkeypatch):
    """As for the other tests, with the integration's own launches in the interpreter too."""
    if request.param == "interpreter":
        from lora_ops.integrations.vllm import launches

        monkeypatch.setattr(ops, "_launches", lambda _: launches)
    with running_on(request.param) as where:
        yield where
