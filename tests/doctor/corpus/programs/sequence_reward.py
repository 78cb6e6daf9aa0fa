"""A recurrent generator, first taught by likelihood and then rewarded, near a reference copy."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.out = nn.Embedding(9, 6), nn.GRU(6, 12, batch_first=True), nn.Linear(12, 9)

    def forward(self, tokens, hidden=None):
        output, hidden = self.gru(self.embed(tokens), hidden)
        return F.log_softmax(self.out(output), dim=-1), hidden


def score(model, tokens):
    return model(tokens[:, :-1])[0].gather(2, tokens[:, 1:].unsqueeze(2)).squeeze(2)


model = Generator()
opt = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(2):
    opt.zero_grad()
    (-score(model, torch.randint(9, (5, 4))).mean()).backward()
    opt.step()
reference = copy.deepcopy(model)
for _ in range(3):
    tokens, hidden = torch.zeros(5, 1, dtype=torch.long), torch.zeros(1, 5, 12)
    for _ in range(4):
        table, hidden = model(tokens[:, -1:], hidden)
        tokens = torch.cat([tokens, torch.multinomial(table[:, 0].exp(), 1)], 1)
    reward = (tokens % 2).float().mean(1)
    logp = score(model, tokens)
    drift = logp - score(reference, tokens).detach()
    loss = -(logp.sum(1) * reward).mean() + 0.01 * drift.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
