import gc
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--mock-gpu", action="store_true", help="run small GPU tests on tests/kernel/mock_cuda")


def pytest_configure(config):
    if config.getoption("--mock-gpu"):
        from tests.kernel.mock_cuda import mock_cards

        stack = ExitStack()
        stack.enter_context(mock_cards())
        config.add_cleanup(stack.close)


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        if not torch.cuda.is_available():
            for item in needing_gpu:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    """The libraries are imported by now, and every full collection of garbage would go over their objects again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _empty_stores(tmp_path_factory):
    """A drafter that the developer has learnt must not be found, nor weights that they have quantised."""
    os.environ["MONOKERNEL_INT4"] = str(tmp_path_factory.mktemp("int4"))
    os.environ["MONOKERNEL_DRAFTERS"] = str(tmp_path_factory.mktemp("drafters"))


@pytest.fixture(autouse=True)
def _hand_back_gpu_memory(request):
    """Workers that each kept their largest test's memory would fill the card between them."""
    yield
    if request.node.get_closest_marker("gpu"):
        from monokernel.bench.memory import release_memory

        release_memory()


@pytest.fixture(scope="session")
def real_model():
    """The folder of SmolLM2-135M-Instruct: MONOKERNEL_TEST_MODEL if set, else downloaded from the Hub."""
    if folder := os.environ.get("MONOKERNEL_TEST_MODEL"):
        return Path(folder)
    from monokernel.text.codec import FILES
    from monokernel.weights.hub import locate

    source = locate(REAL_MODEL)
    source.fetch([*FILES, "generation_config.json", "model.safetensors"], "Downloading")
    return source.folder


@pytest.fixture(scope="session")
def real_engine(real_model):
    """Shared by all tests, so don't close it."""
    from monokernel import Engine

    with Engine.load(real_model) as engine:
        yield engine


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama. Shared by all tests, so copy it before changing it."""
    from tests.support.checkpoints import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("tiny"))
