import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import pytest

import upswing as up
from tests import toys
from upswing.agents.options import Options
from upswing.agents.sources.ray.workers import _pickled
from upswing.base.errors import ConfigError
from upswing.training.setup import make_recipe

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Ray is started only in a network namespace")
def test_on_real_ray():
    from tests.training import isolated

    if not isolated.is_possible():
        pytest.skip("Ray is started only in a network namespace, and `unshare -n` is refused")
    command = [sys.executable, HERE / "isolated.py", "-m", "pytest", "-q", HERE / "ray_scenarios.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(("asked", "workers", "total"), [(None, 2, 16), (None, 3, 18), (4, 8, 8), (6, 3, 6)])
def test_workers_get_equal_shares(asked, workers, total, capsys):
    assert make_recipe(toys.Counter, None, None, Options(workers=workers, num_envs=asked))[0].num_envs == total
    assert ("rather than" in capsys.readouterr().err) == (asked not in (None, total))


def test_bad_options_are_refused_before_ray_starts():
    with pytest.raises(ConfigError, match="not a ready env"):
        up.Trainer(gymnasium.make("CartPole-v1"), workers=2)
    with pytest.raises(ConfigError, match="but there are none"):
        up.Trainer("CartPole-v1", ray_address="auto")
    with pytest.raises(ConfigError, match="cannot be sent to workers"):
        _pickled(threading.Lock())
