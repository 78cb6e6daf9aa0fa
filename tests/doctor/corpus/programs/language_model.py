"""A causal transformer with tied weights and a padding mask, which samples between updates."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(10, 8), nn.Linear(8, 24)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.head = nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x, length = self.embed(tokens), tokens.shape[1]
        future = torch.triu(torch.full((length, length), float("-inf")), 1)
        q, k, v = self.qkv(x).split(8, 2)
        attention = F.softmax(q @ k.transpose(1, 2) / math.sqrt(8) + future, dim=-1)
        return self.head(self.block(x + F.dropout(attention, 0.1, self.training) @ v, src_mask=future))


model = Model()
opt = torch.optim.AdamW(model.parameters(), 1e-3)
for _ in range(3):
    tokens = torch.randint(10, (6, 7))
    mask = torch.ones(6, 6)
    mask[0, 4:] = 0
    table = model.train()(tokens[:, :-1]).log_softmax(-1)
    loss = -(table.gather(2, tokens[:, 1:, None]).squeeze(2) * mask).sum() / mask.sum()
    loss.backward()
    opt.step()
    opt.zero_grad(set_to_none=True)
    with torch.no_grad():
        logits = model.eval()(tokens[:1])[:, -1] / 0.8
        logits[logits < logits.topk(3).values[:, -1:]] = -float("inf")
        torch.multinomial(logits.softmax(-1), 1)
