"""Every shortcut against plain transformers, on one architecture of each kind: in tuning, rewards and prompts."""

import numpy as np
import pytest
import torch

from tests.lm import tiny
from upswing import text
from upswing.lm.codec import Codec
from upswing.lm.decoders import CachedDecoder, PlainDecoder, PrefixCache, PrefixDecoder, Seq2SeqDecoder
from upswing.lm.trials import Decoders
from upswing.prompts import LocalModel
from upswing.prompts.models.protocol import Decoding, Prompt
from upswing.text.tuning.reward_models import ClassifierScorer
from upswing.text.tuning.sampler import Sampler
from upswing.text.tuning.source import LATEST

# One prompt outgrows every window, and each window outgrows the first trial.
PROMPTS = [np.random.default_rng(length).integers(4, 24, length).tolist() for length in (29, 1, 7, 8)]
WINDOW = 20
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
CAUSAL = {
    "gpt2": {},  # Learnt positions.
    "bloom": {},  # ALiBi.
    "gemma2": {"sliding_window": WINDOW, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "llama4_text": {"attention_chunk_size": WINDOW, "floor_scale": WINDOW, "no_rope_layers": [1, 0]},  # And experts.
    "phi3": {"original_max_position_embeddings": WINDOW, "rope_parameters": LONG_ROPE},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # A hybrid cache.
    "mamba": {},
    "bart": {"is_encoder_decoder": False},  # It takes no positions.
    "roberta": {"is_decoder": True},  # Its positions start at the padding's id.
}
GEMMA = tiny.settings("gemma2", sliding_window=WINDOW)
ENCODER_DECODERS = {
    "t5": {"decoder_start_token_id": tiny.PAD},
    "mbart": {"forced_eos_token_id": None},  # It names no start token.
    "t5gemma": {"encoder": GEMMA, "decoder": GEMMA},
}
LABELS = ("a b c", "a b d e f", "a b d e g", "a h", "a i j k", "a i j l")


def gradient(model):
    flat = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return flat


@pytest.mark.slow
@pytest.mark.parametrize("kind", CAUSAL)
def test_tuning_writes_and_learns_as_plain_transformers_does(kind):
    model = tiny.model(kind, **CAUSAL[kind])
    sampler = Sampler(model, Codec(tiny.words()))
    written = sampler.generate(PROMPTS, 2, 4, 1.0, np.random.default_rng(0))
    columns = []
    for owner, row in zip(written.owner, written.tokens.T.tolist(), strict=True):
        logits = model(torch.tensor([PROMPTS[owner] + row]), use_cache=False).logits[0, -len(row) - 1 : -1]
        columns.append(logits.log_softmax(-1)[range(len(row)), row])
    expected = torch.stack(columns, 1) * written.valid
    torch.testing.assert_close(written.log_prob, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(sampler.log_prob(written, 1.0, at_once=200), expected, atol=1e-3, rtol=0)

    weight = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    sampler.backward(written, written.valid[0], lambda places, log_prob: weight[places] @ log_prob, 1.0, at_once=200)
    found = gradient(model)
    (weight * expected).sum().backward()
    assert (found - gradient(model)).norm() < 1e-3 * found.norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", CAUSAL | ENCODER_DECODERS)
def test_a_local_model_answers_as_plain_transformers_does(kind, tmp_path):
    model, tokenizer = tiny.model(kind, **(CAUSAL | ENCODER_DECODERS)[kind]), tiny.words()
    folder = tiny.saved(tmp_path, model, tokenizer)

    @torch.no_grad()
    def greedy(prompt):
        ids = torch.tensor([prompt])
        if model.config.is_encoder_decoder:
            return model.generate(ids, max_new_tokens=3)[0, 1:]
        while ids.shape[1] < len(prompt) + 3 and ids[0, -1] != tiny.EOS:
            ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
        return ids[0, len(prompt) :]

    fast, plain = LocalModel(folder), LocalModel(folder, fast=False)
    for batch in (PROMPTS, PROMPTS[1:]):
        prompts = [Prompt(tiny.spelt(ids), len(tiny.spelt(ids[: len(ids) // 2]))) for ids in batch]
        expected = [tokenizer.decode(greedy(ids), skip_special_tokens=True) for ids in batch]
        assert dict(fast.answers(prompts, Decoding(3))) == dict(enumerate(expected))
        found, wanted = (dict(each.answers(prompts, Decoding(3, labels=LABELS))) for each in (fast, plain))
        assert all(found[row].odds == pytest.approx(wanted[row].odds, abs=1e-3) for row in wanted)


@pytest.mark.parametrize(
    ("kind", "short", "long"),
    [
        ("gpt2", PrefixDecoder, PrefixDecoder),
        ("gemma2", PrefixDecoder, CachedDecoder),
        ("phi3", PrefixDecoder, PlainDecoder),
        ("mamba", CachedDecoder, CachedDecoder),
        ("bart", PlainDecoder, PlainDecoder),
        ("t5", Seq2SeqDecoder, Seq2SeqDecoder),
    ],
)
def test_a_shortcut_is_taken_as_far_as_it_holds(kind, short, long):
    decoders = Decoders(tiny.model(kind, **(CAUSAL | ENCODER_DECODERS)[kind]), prefixes=PrefixCache())
    assert (type(decoders.make(WINDOW)), type(decoders.make(WINDOW + 1))) == (short, long)


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("gpt2", {}, {"padding_side": "left"}),
        ("gpt2", {"pad_token_id": None}, {}),
        ("llama", {"pad_token_id": tiny.EOS}, {}),  # The tokenizer pads with another.
        ("bert", {}, {"padding_side": "left"}),
        ("fnet", {}, {}),  # It has no mask.
    ],
)
def test_a_classifier_scores_a_text_in_a_batch_as_it_does_alone(kind, changes, options, tmp_path):
    judge = tiny.model(kind, "AutoModelForSequenceClassification", num_labels=1, **changes)
    folder = tiny.saved(tmp_path, judge, tiny.words(**options))
    scorer = ClassifierScorer(text.Classifier(folder), torch.device("cpu"), chat=False, conventions=LATEST)
    rows = [*PROMPTS, PROMPTS[2][::-1]]
    found = scorer(tiny.episodes([""] * len(rows), list(map(tiny.spelt, rows))))
    assert found.tolist() == pytest.approx([judge(torch.tensor([ids])).logits.item() for ids in rows], abs=1e-4)


@pytest.mark.slow
def test_adapters_leave_a_router_of_experts_alone():
    model, tokenizer = tiny.model("llama4_text"), tiny.words()
    options = {"steps": 2, "batch_size": 2, "max_new_tokens": 3, "lora_rank": 2, "seed": 0, "progress": False}
    tuned = text.tune(
        model, ["a b"], lambda prompt, completion: ord(completion[-1:] or "a"), tokenizer=tokenizer, **options
    )
    assert tuned.metrics["kl"] != 0
