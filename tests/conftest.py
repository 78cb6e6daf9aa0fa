import gc
import os
import signal

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # On a busy machine, threads that spin make a test crawl.

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.pairs.features")
torch.set_num_threads(1)
gc.set_threshold(50_000)  # Compiling makes many small objects, and collecting after every 700 is slow.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def at_any_speed():
    """What the library does once some seconds have passed, or where cores are idle, it does in no test unasked."""
    with pytest.MonkeyPatch.context() as patch:
        for name in (
            "base.progress.PLAIN_PERIOD",
            "compiler.env_frontend.compiling.MOST_SECONDS",
            "envs.variables.SLOW_CHECK",
            "runs.loop.SAVE_PERIOD",
            "training.bandits.SECONDS",
        ):
            patch.setattr(f"upswing.{name}", 3600)
        patch.setattr("upswing.envs.making.idle_cores", lambda: 1)
        yield


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.name != "test_on_real_ray")  # The longest goes first, so that no core waits.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")


def pytest_collection_finish():
    gc.freeze()  # Else each full collection looks through all that has been imported.
