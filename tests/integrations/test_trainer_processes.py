"""DDP, FSDP2 and accelerate on real processes. The cases are one test, so that they start only once."""

import pytest
import torch.distributed as dist

from tests.parallel.test_processes import output_of


@pytest.mark.slow
@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_cases(tmp_path):
    assert output_of("-m", "tests.integrations.trainer_processes", tmp_path).count("all cases passed") == 2
