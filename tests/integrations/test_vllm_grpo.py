"""`GRPOTrainer` with `use_vllm`, on the real vLLM on a CPU. `.ci/vllm` runs it."""

import os
import subprocess
import sys

import pytest

if (os.environ.get("VLLM_TARGET_DEVICE"), os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
    pytest.skip("needs vLLM on a CPU: run .ci/vllm", allow_module_level=True)

from tests.integrations.vllm_engines import ROOT, _environment


def test_every_request_is_answered_by_its_adapters_latest_values(tmp_path):
    command = [sys.executable, "-m", "tests.integrations.grpo_with_vllm", str(tmp_path)]
    environment = os.environ | _environment(tmp_path) | {"MASTER_ADDR": "127.0.0.1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    assert "passed" in run.stdout
