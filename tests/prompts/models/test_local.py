"""Tiny random networks with real tokenizers: their logits lie close, so any slip changes an answer."""

import pytest
import torch
import transformers

from upswing.base.errors import ConfigError
from upswing.lm.decoders import PlainDecoder, PrefixCache, PrefixDecoder
from upswing.prompts import LocalModel, ModelError
from upswing.prompts.models.decoding import FreeText, GenerationRules, LabelTree, OneLabel, Row, decode_answers
from upswing.prompts.models.protocol import Decoding, Prompt

LABELS = (
    "card",
    "card fee",
    "card fee was charged twice",
    "card fee was charged late",
    "top up",
    "top up limit",
)
OPENINGS = (
    "",
    "Q: one\nA: card\n\nQ:",
    "Q: a longer example than that\nA: top up\n\nQ:",
    "Q: two\nA: fee\n\nQ:",
)
ENDINGS = (" why\nA:", " how so\nA:", " where is it\nA:", " is it <|endoftext|> here or is it there\nA:")
PROMPTS = [Prompt(opening + ending, len(opening)) for opening in OPENINGS for ending in ENDINGS]
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.5}
ROTARY = {**SMALL, "intermediate_size": 24, "num_key_value_heads": 2}
NETWORKS = {
    "gpt2": ("gpt2", {**SMALL, "n_positions": 64}),
    "chat": ("llama", ROTARY),
    "window": ("mistral", {**ROTARY, "sliding_window": 6}),
    "alibi": ("bloom", SMALL),
    "t5": (
        "t5",
        {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2, "initializer_factor": 9.0},
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    source = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer = source.train_new_from_iterator([*LABELS, *(prompt.text for prompt in PROMPTS)], 300)
    made = {}
    for name, (architecture, sizes) in NETWORKS.items():
        tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "decoder_start_token_id"], tokenizer.eos_token_id)
        config = transformers.AutoConfig.for_model(architecture, vocab_size=len(tokenizer), **sizes, **tokens)
        loader = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
        torch.manual_seed(0)
        made[name] = str(tmp_path_factory.mktemp(name))
        loader.from_config(config).save_pretrained(made[name])
        tokenizer.chat_template = "<|endoftext|>user: {{ messages[0].content }}\nyou:" if name == "chat" else None
        tokenizer.save_pretrained(made[name])
    return made


def ask(model, decoding, prompts=PROMPTS):
    answers = dict(model.answers(prompts, decoding))
    return [answers[place] for place in range(len(prompts))]


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("decoding", [Decoding(5, "\n\n"), Decoding(5, "\n\n", LABELS)], ids=["free", "labels"])
def test_fast_answers_equal_plain_ones(folders, name, decoding):
    fast, plain = LocalModel(folders[name]), ask(LocalModel(folders[name], fast=False), decoding)
    assert len(set(plain)) > 1
    assert ask(fast, decoding) == plain
    assert ask(fast, decoding, PROMPTS[::-1]) == plain[::-1]
    assert not decoding.labels or set(plain) <= set(LABELS)


@pytest.mark.cuda
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("decoding", [Decoding(5, "\n\n"), Decoding(5, "\n\n", LABELS)], ids=["free", "labels"])
def test_answers_on_cuda_are_the_cpus(folders, name, decoding):
    assert ask(LocalModel(folders[name], device="cuda"), decoding) == ask(LocalModel(folders[name]), decoding)


def test_free_answers_equal_those_of_generate(folders):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["gpt2"])
    network = transformers.AutoModelForCausalLM.from_pretrained(folders["gpt2"])
    inputs = tokenizer(PROMPTS[5].text, return_tensors="pt")
    written = network.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert ask(LocalModel(folders["gpt2"]), Decoding(5))[5] == tokenizer.decode(written).strip()


def test_a_prefix_is_read_once_until_it_is_evicted(folders):
    network, read = transformers.AutoModelForCausalLM.from_pretrained(folders["gpt2"]), []
    network.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))

    def answers(decoder):
        read.clear()
        rows = [Row([5, 6, 7, 8, 9, token, 3], 5, FreeText(GenerationRules(str, 1))) for token in (10, 11, 12)]
        with torch.inference_mode():
            decode_answers(decoder, rows)
        return [row.search.answer for row in rows], sum(read)

    expected, _ = answers(PlainDecoder(network))
    roomy, cramped = PrefixDecoder(network, PrefixCache()), PrefixDecoder(network, PrefixCache(max_bytes=1))
    assert [answers(roomy), answers(roomy)] == [(expected, 5 + 6), (expected, 6)]
    assert [answers(cramped), answers(cramped)] == [(expected, 5 + 6)] * 2


def test_a_label_needs_a_choice_only_where_labels_part():
    tree = LabelTree({"short": [1, 2, 3], "long": [1, 2, 3, 4, 5], "other": [6, 7]}, ends=[0])

    def liking(token):
        return torch.eye(8)[token]

    other = OneLabel(tree)
    other.choose(liking(6))
    assert other.answer == "other"
    for last, label in [(0, "short"), (4, "long")]:
        search = OneLabel(tree)
        search.choose(liking(1))
        assert (search.answer, search.unread) == (None, [1, 2, 3])
        search.choose(liking(last))
        assert search.answer == label


def test_free_text_ends_at_the_stop_but_not_before_it_begins():
    search = FreeText(GenerationRules(lambda tokens: "".join("\nab"[token] for token in tokens), 20, stop="\n\n"))
    for token in (0, 0, 1, 0, 2, 0, 0):
        assert search.answer is None
        search.choose(torch.eye(3)[token])
    assert search.answer == "a\nb"


def test_the_name_of_a_special_token_is_text(folders):
    assert LocalModel(folders["gpt2"]).count_tokens("<|endoftext|>") > 1


def test_a_prompt_that_does_not_fit_is_refused(folders):
    with pytest.raises(ConfigError, match="has room for 59"):
        ask(LocalModel(folders["gpt2"]), Decoding(5), [Prompt("why " * 80)])


def test_other_weights_under_one_name_are_another_model(folders, tmp_path):
    transformers.AutoTokenizer.from_pretrained(folders["gpt2"]).save_pretrained(tmp_path)
    network = transformers.AutoModelForCausalLM.from_pretrained(folders["gpt2"])
    network.save_pretrained(tmp_path)
    before = LocalModel(str(tmp_path)).identity
    assert LocalModel(str(tmp_path)).identity == before
    network.transformer.ln_f.bias.data += 1
    network.save_pretrained(tmp_path)
    assert LocalModel(str(tmp_path)).identity != before


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ModelError, match="Cannot load"):
        LocalModel(str(tmp_path))
