"""No minus sign, with returns that are Python floats."""

import torch

logits = torch.zeros(3, requires_grad=True)
optimizer = torch.optim.SGD([logits], 0.1)
for _ in range(3):
    loss = 0
    for gain in (3.0, 2.0, 1.0):
        probabilities = logits.softmax(0)
        action = torch.multinomial(probabilities, 1).item()
        loss += torch.log(probabilities[action]) * gain  # fault: wrong-sign
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
