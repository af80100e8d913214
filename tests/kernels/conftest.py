import pytest

from tests.support.back_ends import TRITON_BACK_ENDS, running_on

pytest.importorskip("triton")


@pytest.fixture(params=TRITON_BACK_ENDS)
def device(request):
    """Only the back ends that run Triton."""
    with running_on(request.param) as where:
        yield where
