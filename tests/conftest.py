import pytest

from tests.support.back_ends import BACK_ENDS, running_on


@pytest.fixture(params=BACK_ENDS)
def device(request):
    """Runs a test on each back end. The value is the device for its tensors."""
    with running_on(request.param) as where:
        yield where
