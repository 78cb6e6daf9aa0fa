import pytest
import torch

from tests.lm import tiny
from upswing.lm.packing import packs, read_packed
from upswing.lm.trials import Decoders

ROWS = [[4, 5, 6, 7], [4, 5], [9], [4, 5, 8, 7, 6], [4, 5, 6, 7], [4, 6, 6]]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_tree_gives_each_row_the_features_that_it_has_alone(kind):
    model, rows = tiny.model(kind), sorted(ROWS)
    features, paths = read_packed(model, rows)
    assert len(features) == 10
    for row, path in zip(rows, paths, strict=True):
        torch.testing.assert_close(features[path], model(torch.tensor([row])).logits[0], atol=1e-5, rtol=0)


def test_packs_count_shared_tokens_once():
    assert list(packs(ROWS, 7)) == [[1, 0, 4, 3], [5, 2]]
    assert list(packs(ROWS, 1)) == [[1], [0], [4], [3], [5], [2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "settings", "limit"),
    [
        ("llama", {"max_position_embeddings": 50}, 50),
        ("gemma2", {"sliding_window": 20}, 20),
        ("bloom", {}, 0),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 0),
        ("bart", {"is_encoder_decoder": False}, 0),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_only_full_attention_with_given_positions_reads_a_tree(kind, settings, limit, dtype):
    assert Decoders(tiny.model(kind, **settings).to(dtype)).packing_limit == limit
