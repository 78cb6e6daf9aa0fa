import pytest
import torch

from upswing.text.seqgan import discriminators
from upswing.text.seqgan.corpus import resized
from upswing.text.seqgan.discriminators import build_discriminator, discriminator_loss, log_odds
from upswing.text.seqgan.options import SeqGAN


@pytest.fixture(params=["cnn", "gru", "generator"])
def discriminator(request, make_model):
    torch.manual_seed(0)
    config = SeqGAN(discriminator=request.param, discriminator_size=7, discriminator_embedding_size=5, widths=(2, 6))
    discriminator = build_discriminator(make_model(8, 9), config)
    if request.param == "generator":  # It starts with no evidence at all.
        torch.nn.init.normal_(discriminator.by_token)
    return discriminator


def test_a_score_depends_on_neither_padding_nor_other_rows(discriminator, monkeypatch):
    monkeypatch.setattr(discriminators, "CHUNK_TOKENS", 12)
    rows = [torch.randint(1, 9, (length, 1)) for length in (3, 1, 8, 2, 8, 5)]
    batch = torch.cat([resized(row, 11) for row in rows], dim=1)
    alone = torch.cat([discriminator.eval()(row) for row in rows])
    torch.testing.assert_close(discriminator(batch), alone)
    torch.testing.assert_close(log_odds(discriminator.train(), batch), alone)
    assert len(alone.unique()) == len(rows)


def test_it_learns_word_order(discriminator):
    optimiser = torch.optim.Adam(discriminator.parameters(), 0.02)
    for _ in range(60):
        real = torch.randint(1, 9, (4, 24)).sort(0).values
        optimiser.zero_grad()
        discriminator_loss(discriminator, real, resized(real.flip(0), 6))[0].backward()
        optimiser.step()
    rising, falling = log_odds(discriminator, torch.tensor([[1, 3, 5, 8], [8, 5, 3, 1]]).T).sigmoid()
    assert rising > 0.9 > 0.1 > falling
