import pytest

from monokernel.cuda.runtime import CudaRuntime

from .twin import TwinRuntime


@pytest.fixture(scope="module", params=["twin", pytest.param("gpu", marks=pytest.mark.gpu)])
def make_runtime(request):
    """Tests that take this run twice: on the CPU twin, which takes the given limits, and on the whole GPU."""
    return TwinRuntime if request.param == "twin" else lambda **limits: CudaRuntime()
