"""Fixtures that run each test with the torch engine on the CPU, and again on CUDA if it is available."""

import pytest
import torch

from gazeserve.files import get_default_cache_dir
from gazeserve.inference.cuda.engine import TorchEngine
from gazeserve.inference.factory import list_served_models
from gazeserve.pipeline.pipeline import Pipeline

REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, REQUIRES_CUDA])])
def torch_engine(request, store):
    engine = TorchEngine(list_served_models(store), get_default_cache_dir(), request.param)
    Pipeline(engine, store).warm_up()
    return engine


@pytest.fixture
def torch_pipeline(torch_engine, store):
    return Pipeline(torch_engine, store)
