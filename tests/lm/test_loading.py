"""What cannot write is refused with its cause, and a model's folder is only ever data."""

import json

import pytest
import torch
import transformers

from tests.lm import tiny
from upswing import text
from upswing.base.errors import ConfigError
from upswing.prompts import LocalModel, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning")


def nothing(prompt, completion):
    return 0


def tune(model, **options):
    return text.tune(model, ["a"], nothing, steps=1, batch_size=1, max_new_tokens=2, progress=False, **options)


def assert_refused(folder, cause):
    with pytest.raises(ModelError, match=cause):
        LocalModel(folder)
    with pytest.raises(ConfigError, match=cause):
        tune(folder)


def edit_json(path, **changes):
    kept = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in kept.items() if value is not None}))


def pickle_weights(folder, name="pytorch_model.bin"):
    torch.save(tiny.model("gpt2").state_dict(), folder / name)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("kind", "loader", "cause"),
    [
        ("bert", "AutoModelForMaskedLM", "masked"),
        ("bert", "AutoModelForPreTraining", "masked"),
        ("mpnet", "AutoModel", "no model with a head"),
        ("llama", "AutoModel", "has no lm_head.weight"),
        ("gpt2", "AutoModelForSequenceClassification", "no model with a head"),
    ],
)
def test_a_model_that_cannot_write_is_refused(tmp_path, kind, loader, cause):
    model = tiny.model(kind, loader)
    assert_refused(tiny.saved(tmp_path, model, tiny.words()), cause)
    with pytest.raises(ConfigError, match=r"masked|no head"):
        tune(model, tokenizer=tiny.words())


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    assert_refused(tiny.saved(tmp_path, tiny.model("gpt2")), "tokenizer")


@pytest.mark.parametrize("named_by", ["nothing", "config", "index", "adapter"])
def test_pickled_weights_are_refused(tmp_path, named_by):
    folder = tiny.saved(tmp_path, tiny.model("gpt2"), tiny.words())
    pickle_weights(tmp_path, "pytorch_model.bin" if named_by == "nothing" else "adapter_model.bin")
    if named_by == "config":
        edit_json(tmp_path / "config.json", transformers_weights="adapter_model.bin")
    elif named_by == "index":
        (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"wte": "adapter_model.bin"}}')
    elif named_by == "adapter":
        (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(folder, "(?i)pickle")


def test_a_config_cannot_ask_for_a_kernel(tmp_path):
    folder = tiny.saved(tmp_path, tiny.model("gpt2"), tiny.words())
    edit_json(tmp_path / "config.json", attn_implementation="./no/kernel")
    assert_refused(folder, "asks for the code")


def test_a_run_of_the_first_conventions_opens_the_users_pickle_but_not_its_own(tmp_path):
    model, run = tmp_path / "model", tmp_path / "run"
    tune(tiny.saved(model, tiny.model("gpt2"), tiny.words()), run_dir=run)
    pickle_weights(model)
    with pytest.raises(ConfigError, match="Pickled"):
        text.load(run)
    edit_json(run / "config.json", conventions=None)
    assert all(map(torch.equal, text.load(run).model.parameters(), tiny.model("gpt2").parameters()))
    edit_json(run / "config.json", model=str(model.rename(run / "brought")))
    with pytest.raises(ConfigError, match="Pickled"):
        text.load(run)


def test_a_run_writes_through_no_link(tmp_path):
    run, outside = tmp_path / "run", tmp_path / "outside"
    tune(tiny.model("gpt2"), tokenizer=tiny.words(), run_dir=run)
    (run / "model").rename(outside)
    (outside / "config.json").write_text("mine")
    for name in ("model", ".model.partial"):
        (run / name).symlink_to(outside)
    text.resume(run, reward=nothing, steps=2, progress=False)
    assert (outside / "config.json").read_text() == "mine"
    assert json.loads((run / "model" / "config.json").read_text())["model_type"] == "gpt2"


def test_a_generation_config_that_transformers_would_not_save_is_kept(tmp_path):
    model = tiny.model("gpt2")
    model.generation_config.update(do_sample=False, temperature=0.6)
    tune(model, tokenizer=tiny.words(), run_dir=tmp_path)
    kept = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").generation_config
    assert (kept.temperature, kept.do_sample, kept.eos_token_id) == (0.6, False, tiny.EOS)
    assert text.load(tmp_path).model.generation_config.temperature == 0.6
