import json
import shutil

import peft
import pytest
import torch
import transformers

from tests.text.tuning.test_tuning import count_b, same
from upswing import text
from upswing.base.errors import ConfigError
from upswing.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::upswing.UpswingWarning", "ignore:fan_in_fan_out")
IDS = torch.tensor([[1, 3, 2]])


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def adapted(model, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = peft.LoraConfig(**{"r": 3, "target_modules": ["c_attn"], "init_lora_weights": False} | settings)
        return peft.get_peft_model(model, config).eval()


def assert_alike(first, second):
    torch.testing.assert_close(first(IDS).logits, second(IDS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_lora_run_holds_its_adapter_and_no_copy_of_the_model(tune, folder, tmp_path, precision):
    tuned = tune(count_b, lora_rank=2, precision=precision, run_dir=tmp_path / "run")
    tuned.save_pretrained(tmp_path / "adapter", merge=False)
    assert RunFolder.open(tmp_path / "run").load("inputs")["model"] is None
    assert not list(tmp_path.glob("**/model.safetensors"))
    assert_alike(peft.PeftModel.from_pretrained(loaded(folder), tmp_path / "adapter"), tuned.model)
    assert_alike(loaded(tmp_path / "run" / "model"), tuned.model)
    with pytest.raises(ConfigError, match="a mix of both"):
        tuned.save_pretrained(tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("given", ["folder", "peft", "merged", "transformers"])
@pytest.mark.parametrize("settings", [{}, {"use_rslora": True, "lora_dropout": 0.5, "modules_to_save": ["ln_f"]}])
def test_tuning_goes_on_from_an_adapter_that_is_left_alone(tune, folder, tmp_path, given, settings):
    start = adapted(loaded(folder), **settings)
    start.save_pretrained(tmp_path / "start")
    before = start(IDS).logits
    if given == "merged":
        start.merge_adapter()
    model = {"folder": tmp_path / "start", "transformers": loaded(tmp_path / "start")}.get(given, start)
    assert_alike(tune(count_b, model=model, steps=0).model, start)
    tuned, longer = tune(count_b, model=model, run_dir=tmp_path / "run"), tune(count_b, model=model, steps=4)
    torch.testing.assert_close(start(IDS).logits, before)
    assert tuned.config.lora_rank == 3 and not torch.allclose(tuned.model(IDS).logits, before, atol=1e-3)
    shutil.rmtree(tmp_path / "start")
    assert same(text.load(tmp_path / "run"), tuned)
    assert same(text.resume(tmp_path / "run", reward=count_b, steps=4, progress=False), longer)
    assert_alike(loaded(tmp_path / "run" / "model"), longer.model)


def test_a_loaded_model_is_known_by_its_name_only_while_no_weight_differs(tune, folder, tmp_path):
    model = loaded(folder)
    tune(count_b, model=model, lora_rank=2, run_dir=tmp_path / "as loaded")
    model.get_parameter("transformer.h.1.mlp.c_fc.weight").data[3, 7] += 1
    tuned = tune(count_b, model=model, lora_rank=2, run_dir=tmp_path / "changed")
    assert [RunFolder.open(tmp_path / name).config["model"] for name in ("as loaded", "changed")] == [str(folder), None]
    assert same(text.load(tmp_path / "changed"), tuned)
    assert_alike(loaded(tmp_path / "changed" / "model"), tuned.model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "Only LoRA"),
        ({"megatron_config": {"a": 1}}, "would import code"),
        ({"base_model_name_or_path": None}, "does not name its model"),
        ({"target_modules": ["c_fc"]}, "does not fit its model"),
        ({"r": 5}, "does not fit its model"),
    ],
)
def test_an_adapter_that_cannot_be_tuned_is_named(tune, folder, tmp_path, change, cause):
    adapted(loaded(folder)).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ConfigError, match=cause):
        tune(count_b, model=tmp_path)


def test_another_rank_and_an_adapter_of_nothing_are_refused(tune, folder, tmp_path):
    with pytest.raises(ConfigError, match="has the rank 3"):
        tune(count_b, model=adapted(loaded(folder)), lora_rank=4)
    with pytest.raises(ConfigError, match="there is no adapter"):
        tune(count_b, steps=0).save_pretrained(tmp_path, merge=False)


def test_a_second_stage_goes_on_with_the_adapter_of_the_first(tune, tmp_path):
    second = tune(count_b, model=tune(count_b, lora_rank=2), lora_rank=2)
    second.save_pretrained(tmp_path, merge=False)
    assert_alike(loaded(tmp_path), second.model)


def test_a_model_that_was_loaded_in_less_precision_than_its_files_is_kept_in_the_run(tune, folder, tmp_path):
    tuned = tune(count_b, model=loaded(folder).half(), lora_rank=2, run_dir=tmp_path)
    assert same(text.load(tmp_path), tuned)
