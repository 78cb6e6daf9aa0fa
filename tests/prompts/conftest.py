import pytest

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
