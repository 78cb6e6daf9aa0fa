import json
import string
import sys

import gymnasium
import minari
import numpy as np
import pytest

import upswing as up
from tests import toys
from tests.agents.recorded.episodes import Cue, cues, offline
from tests.cli.test_train_and_eval import SMALL, run
from upswing.agents.sources.recorded.datasets import write_dataset
from upswing.envs.making import make_env
from upswing.envs.preparation import Preparation
from upswing.training.settings import CommandSettings, resolve

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def agent():
    return toys.trainer("CartPole-v1").agent()


@pytest.mark.slow
def test_record_then_train_then_resume_then_go_online(capsys):
    toys.trainer("CartPole-v1", run_dir="teacher").save()
    code, out, _ = run(capsys, "record", "teacher", "pole", "--episodes", 3, "--json")
    assert (code, json.loads(out)["steps"]) == (0, minari.MinariDataset("pole/data").total_steps)
    code, _, err = run(capsys, "train", "--data", "pole", *SMALL, "--batches", 2, "--run-dir", "pupil")
    assert code == 0 and "Data: 3 episodes" in err
    assert json.loads(run(capsys, "resume", "pupil", "--steps", 64, "--json")[1])["steps"] == 64
    assert "names no env" in run(capsys, "eval", "pupil")[2]
    assert run(capsys, "eval", "pupil", "--env", "CartPole-v1", "--episodes", 2)[0] == 0
    assert run(capsys, "train", "--config", "pupil", "--run-dir", "again")[0] == 0
    assert run(capsys, "train", "CartPole-v1", "--init-from", "pupil", *SMALL, "--run-dir", "online")[0] == 0


def test_the_command_and_the_trainer_give_data_the_same_long_horizon(agent):
    episodes = up.record(agent, "CartPole-v1", episodes=2, seed=0)
    objective = up.Trainer("CartPole-v1", data=episodes, progress=False).objective
    assert objective == resolve({"data": "pole", "algo": "awr"}, CommandSettings).objective == up.AWR(gamma=0.997)


def test_minari_opens_a_recording_by_its_id_and_its_episodes_replay(agent):
    up.record(agent, "CartPole-v1", "minari/mine/pole-v0", episodes=3, seed=0)
    dataset = minari.load_dataset("mine/pole-v0")
    assert dataset.id == "mine/pole-v0" and "mine/pole-v0" in minari.list_local_datasets()
    env = dataset.recover_environment()
    for episode, facts in zip(dataset, dataset.storage.get_episode_metadata(range(3)), strict=True):
        first = env.reset(seed=int(facts["seed"]))[0]
        shown, _, ended, *_ = zip(*map(env.step, episode.actions), strict=True)
        assert np.array_equal(episode.observations, [first, *shown])
        assert np.array_equal(episode.terminations, ended)


def test_what_minari_wrote_reads_as_a_dataset_an_id_a_folder_or_a_selection():
    swings = [episode | {"actions": np.full((4, 1), push - 1.0)} for push, episode in enumerate(cues(3, 4))]
    dataset = minari.create_dataset_from_buffers(
        "own/swing-v0",
        [minari.data_collector.EpisodeBuffer(**episode) for episode in swings],
        observation_space=Cue.observation_space,
        action_space=gymnasium.spaces.Box(-2, 2, (1,)),
    )
    forms = dataset, "own/swing-v0", "minari/own/swing-v0", "minari/own/swing-v0/data"
    assert len({offline(None, form).step()["loss"] for form in forms}) == 1
    chosen = offline(None, dataset.filter_episodes(lambda episode: episode.id == 2))
    chosen.step()
    assert (chosen._state.source.rollout.action == 0.5).all()


def played_by_hand(env, steps=3):
    observations = [env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(steps))]
    ends = {"terminations": np.zeros(steps, bool), "truncations": np.arange(steps) == steps - 1}
    return {"observations": observations, "actions": np.zeros(steps, int), "rewards": np.zeros(steps), **ends}


@pytest.mark.parametrize("id", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-GoToObj-v0"])
def test_minigrids_missions_are_read_as_its_prepared_env_gives_them(id):
    pytest.importorskip("minigrid")
    raw = gymnasium.make(id)
    episode = played_by_hand(raw)
    nest = {key: [obs[key] for obs in episode["observations"]] for key in raw.observation_space}
    text = gymnasium.spaces.Text(99, charset=string.ascii_letters + " ")
    dataset = minari.create_dataset_from_buffers(
        "own/grid-v0",
        [minari.data_collector.EpisodeBuffer(**episode | {"observations": nest})],
        env=raw,
        observation_space=gymnasium.spaces.Dict(raw.observation_space.spaces | {"mission": text}),
    )
    prepared = [played_by_hand(make_env(id, None, Preparation()))]
    trainers = [offline(*given) for given in ((id, prepared), (id, dataset), (None, dataset), (id, [episode]))]
    assert len({trainer._state.source._store.checksum() for trainer in trainers}) == 1
    assert "loss" in trainers[1].step()
    assert trainers[2].recipe.interface == trainers[0].recipe.interface


@pytest.mark.slow
@pytest.mark.parametrize(("prepare", "shape"), [(False, (210, 160, 3)), (None, (4, 84, 84))])
def test_atari_is_played_with_the_frames_that_were_recorded(prepare, shape):
    pytest.importorskip("ale_py"), pytest.importorskip("cv2")
    episode = played_by_hand(make_env("ALE/Pong-v5", None, Preparation(prepare)))
    agent = offline("ALE/Pong-v5", [episode], engine="torch").agent()
    assert agent.make_env("ALE/Pong-v5").observation_space.shape == agent.interface.observation_spaces[0].shape == shape


def test_a_dataset_is_added_to_but_never_overwritten(agent):
    first = up.record(agent, "CartPole-v1", "pole", episodes=2, seed=0)
    with pytest.raises(up.UpswingError, match="never overwritten"):
        up.record(agent, "CartPole-v1", "pole")
    with pytest.raises(up.UpswingError, match="has the observation_space"):
        write_dataset("pole", cues(1), Cue(), append=True)
    second = up.record(agent, "CartPole-v1", "pole", episodes=1, seed=1, append=True)
    kept = [episode.actions.tolist() for episode in minari.MinariDataset("pole/data")]
    assert kept == [episode["actions"].tolist() for episode in first + second]


def test_an_interrupted_recording_leaves_the_dataset_as_it_was():
    def interrupted():
        yield from cues(2)
        raise KeyboardInterrupt

    for count in (3, 4):
        with pytest.raises(KeyboardInterrupt):
            write_dataset("cues", interrupted(), Cue(), append=True)
        write_dataset("cues", cues(count), Cue(), append=True)
    assert minari.MinariDataset("cues/data").total_episodes == 7


def test_a_bad_dataset_is_named(tmp_path):
    with pytest.raises(up.UpswingError, match="neither a folder"):
        offline(None, "no/such-v0")
    data = cues(3, 4)
    data[1]["rewards"][2] = np.nan
    write_dataset("cues", data, Cue())
    with pytest.raises(up.UpswingError, match="cues-v0, episode 1 has rewards = nan at step 2"):
        offline(None, "cues")
    with pytest.raises(up.UpswingError, match="has the action space"):
        offline("Pendulum-v1", "cues")
    (tmp_path / "cues/data/main_data.hdf5").write_bytes(b"cut")
    with pytest.raises(up.UpswingError, match="Minari cannot read"):
        offline(None, "cues")


def test_a_dataset_alone_imports_no_module(agent, tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    up.record(agent, "CartPole-v1", "pole", episodes=1)
    file = tmp_path / "pole/data/metadata.json"
    metadata = json.loads(file.read_text().replace("gymnasium.envs.classic_control.cartpole", "own_code"))
    file.write_text(json.dumps(metadata))
    offline(None, "pole").step()
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(up.UpswingError, match="does not hold its spaces"):
        offline(None, "pole")
    assert "own_code" not in sys.modules


def test_without_minari_the_extra_is_named_and_lists_still_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(up.UpswingError, match=r"upswing\[data\]"):
        offline(None, "pole")
    assert offline(Cue, cues(3)).step()["steps"] == 24


def test_a_team_cannot_be_recorded():
    with pytest.raises(up.UpswingError, match="one agent's"):
        up.record(toys.trainer(toys.Shifts).agent(), toys.Shifts)
