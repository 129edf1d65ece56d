"""Points the Hub client at a server on loopback. That has to happen before huggingface_hub is imported."""

import gc
import os
import shutil
import signal
import tempfile
import uuid

import pytest

from tests.support.hub_server import TOKEN, USER, Hub
from tests.support.processes import python

HUB, HOME = Hub(), tempfile.mkdtemp(prefix="hf-home-")
for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_HUB_OFFLINE"):
    os.environ.pop(name, None)
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    HF_TOKEN=TOKEN,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    DS_ACCELERATOR="cpu",
    CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0"),
    OMP_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
)


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need Python's usual handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # each `train()` collects garbage, and would walk through all that the libraries made on import


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("hf_ppo_ext.saving.repos.RETRY_WAITS", (0, 0))
    yield HUB
    HUB.faults.clear()


@pytest.fixture
def repo_id():
    return f"{USER}/model-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def trl_1_12(tmp_path_factory):
    """A folder with the last TRL that had PPO."""
    folder = os.environ.get("TRL_1_12_PATH")
    if folder is None:
        folder = tmp_path_factory.mktemp("trl")
        python("-m", "pip", "install", "--no-deps", "--target", folder, "trl==1.12.0")
    return folder


@pytest.fixture(autouse=True)
def environment_restored():
    """TrainingArguments talks to accelerate through environment variables."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
