import json

import numpy as np
import onnxruntime
import pytest

import upswing as up
from tests import toys
from upswing.cli import main


@pytest.mark.slow
def test_a_run_that_saw_masks_exports_with_one(tmp_path, capsys):
    run, out = tmp_path / "run", tmp_path / "taxi.onnx"
    taxi = next(id for id in toys.gymnasium.registry if id.startswith("Taxi-"))
    trainer = toys.trainer(taxi, None, up.Network((8,)), run_dir=run)
    trainer.step()
    assert main(["export", str(run), str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {
        "path": str(out),
        "inputs": {"obs": "int64 [batch]", "mask": "bool [batch, 6]"},
        "outputs": {"action": "int64 [batch]"},
    }
    obs, mask, agent = np.arange(60), np.arange(60)[:, None] % 3 == np.arange(6) % 3, up.load(run)
    (actions,) = onnxruntime.InferenceSession(out).run(None, {"obs": obs, "mask": mask})
    assert actions.tolist() == [agent.act(one, mask=legal) for one, legal in zip(obs, mask, strict=True)]
    assert b"site-packages" not in out.read_bytes()
    assert main(["export", str(run), str(out), "--checkpoint", "best"]) == 2
