"""A convolutional classifier with a focal loss, a data loader, a scheduler and a best checkpoint."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten())
        self.head = nn.Linear(self.features(torch.zeros(2, 1, 6, 6)).shape[1], 3)
        self.features[0].bias.data.zero_()

    def forward(self, x):
        return self.head(F.dropout(self.features(x), 0.25, self.training))


data = torch.utils.data.TensorDataset(torch.randn(24, 1, 6, 6), torch.randint(3, (24,)))
net = Net()
opt = torch.optim.SGD(net.parameters(), 0.05, momentum=0.9, nesterov=True, weight_decay=1e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 2)
scaler = torch.amp.GradScaler("cpu")
for _ in range(2):
    net.train()
    for x, y in torch.utils.data.DataLoader(data, batch_size=8, shuffle=True):
        surprise = F.cross_entropy(net(x), y, reduction="none")
        loss = ((1 - torch.exp(-surprise)) ** 2 * surprise * torch.tensor([1.0, 2.0, 0.5])[y]).mean()
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    schedule.step()
    net.eval()
    with torch.inference_mode():
        scores = net(data.tensors[0]).softmax(1).numpy()
    best = {key: value.clone() for key, value in net.state_dict().items()}
net.load_state_dict(best)
