import sys

import pytest

from tests.prompts import toys
from tests.prompts.server import Server


@pytest.fixture
def server(monkeypatch):
    """An endpoint on loopback. No test has a real key, a proxy or a long wait between tries."""
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-for-tests")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    with Server() as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        yield running


@pytest.fixture
def toy_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("upswing.prompts.models.encoders.PretrainedEncoder", lambda *_, **__: toys.encoder)
    for name, examples in {"pool": toys.POOL, "train": toys.TRAIN, "dev": toys.DEV}.items():
        toys.write(name, examples)
