import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from upswing.prompts import ModelError
from upswing.prompts.models.encoders import PretrainedEncoder

TEXTS = ["a much longer text than the other one", "short"]
SMALL = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").train_new_from_iterator(TEXTS, 280)
    made = {}
    for name, sizes in {"bert": {"intermediate_size": 8}, "gpt2": {}, "t5": {"d_ff": 8, "d_kv": 4}}.items():
        config = transformers.AutoConfig.for_model(name, vocab_size=len(tokenizer), **SMALL, **sizes)
        made[name] = tmp_path_factory.mktemp(name)
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(made[name])
        tokenizer.save_pretrained(made[name])
    return made


def states(folder):
    """Each text's states [T, H], read alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    network = network.encoder if network.config.is_encoder_decoder else network
    return [network(tokenizer(text, return_tensors="pt").input_ids).last_hidden_state[0] for text in TEXTS]


def with_modules(source, folder, **configs):
    shutil.copytree(source, folder)
    modules = [{"type": "sentence_transformers.models.Transformer", "path": "", "name": "0"}]
    for place, (kind, config) in enumerate(configs.items(), 1):
        modules.append({"type": f"sentence_transformers.models.{kind}", "path": f"{place}_{kind}", "name": str(place)})
        (folder / modules[-1]["path"]).mkdir()
        width = {"word_embedding_dimension": 12} if kind == "Pooling" else {}
        (folder / modules[-1]["path"] / "config.json").write_text(json.dumps(width | config))
    (folder / "modules.json").write_text(json.dumps(modules))
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_a_plain_model_s_states_are_averaged(networks, name):
    expected = torch.stack([each.mean(0) for each in states(networks[name])])
    torch.testing.assert_close(PretrainedEncoder(str(networks[name]))(TEXTS), expected)


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda each: each[0]),
        ({"pooling_mode_lasttoken": True}, lambda each: each[-1]),
        ({"pooling_mode": "max"}, lambda each: each.amax(0)),
    ],
)
def test_it_pools_as_its_config_says_but_for_a_run_that_did_not(networks, tmp_path, config, pool):
    name, alone = with_modules(networks["bert"], tmp_path / "m", Pooling=config), states(networks["bert"])
    torch.testing.assert_close(PretrainedEncoder(name)(TEXTS), torch.stack(list(map(pool, alone))))
    averaged = torch.stack([each.mean(0) for each in alone])
    torch.testing.assert_close(PretrainedEncoder(name, own_pooling=False)(TEXTS), averaged)


def test_a_dense_layer_follows_the_pooling(networks, tmp_path):
    dense = {"in_features": 12, "out_features": 5, "bias": False, "activation_function": "torch.nn.Tanh"}
    name = with_modules(networks["bert"], tmp_path / "m", Pooling={"pooling_mode": "cls"}, Dense=dense)
    weight = torch.linspace(-1, 1, 60).view(5, 12)
    safetensors.torch.save_file({"linear.weight": weight}, f"{name}/2_Dense/model.safetensors")
    expected = torch.stack([(weight @ each[0]).tanh() for each in states(networks["bert"])])
    torch.testing.assert_close(PretrainedEncoder(name)(TEXTS), expected)


def test_a_module_that_is_not_known_is_named(networks, tmp_path):
    with pytest.raises(ModelError, match="a module of the kind LSTM"):
        PretrainedEncoder(with_modules(networks["bert"], tmp_path / "m", LSTM={}))(TEXTS)


@pytest.mark.parametrize("config", [{"pooling_mode": "mean"}, {"pooling_mode_mean_tokens": True}])
def test_the_mean_and_the_norm_are_those_of_sentence_transformers(networks, tmp_path, config):
    from sentence_transformers import SentenceTransformer  # It is slow to import.

    name = with_modules(networks["bert"], tmp_path / "m", Pooling=config, Normalize={})
    model = SentenceTransformer(name, device="cpu", local_files_only=True)
    model.tokenizer.pad_token = model.tokenizer.eos_token
    torch.testing.assert_close(PretrainedEncoder(name)(TEXTS), model.encode(TEXTS, convert_to_tensor=True))


@pytest.mark.parametrize(
    ("activation", "file", "message"),
    [
        ("torch.nn.Tanh", "pytorch_model.bin", "has no safetensors weights"),
        ("own_code.Activation", "model.safetensors", "no layer of torch.nn"),
    ],
)
def test_a_dense_layer_with_pickled_weights_or_code_of_its_own_is_refused(
    networks, tmp_path, activation, file, message
):
    dense = {"in_features": 12, "out_features": 5, "bias": False, "activation_function": activation}
    name = with_modules(networks["bert"], tmp_path / "m", Dense=dense)
    save = torch.save if file.endswith(".bin") else safetensors.torch.save_file
    save({"linear.weight": torch.ones(5, 12)}, f"{name}/1_Dense/{file}")
    with pytest.raises(ModelError, match=message):
        PretrainedEncoder(name)(TEXTS)
