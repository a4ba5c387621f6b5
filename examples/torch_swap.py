"""A plain torch loop with one import changed: it grows its batch, stops in mid-epoch and resumes.

The data is scikit-learn's copy of the UCI handwritten digits (E. Alpaydin and C. Kaynak).
"""

import torch
from sklearn.datasets import load_digits

from ladle.torch import DataLoader

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
digits = torch.utils.data.TensorDataset(x[:1500], y[:1500])
model = torch.nn.Linear(64, 10)
optimizer = torch.optim.Adam(model.parameters(), 0.03)


def train(loader, steps=None):
    rows = 0
    for step, (inputs, targets) in enumerate(loader, 1):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        rows += len(targets)
        loader.batch_size = min(loader.batch_size + 1, 64)
        if step == steps:
            break
    return rows


loader = DataLoader(digits, batch_size=8, shuffle=True)
before = train(loader, steps=20)
checkpoint = loader.state_dict()

loader = DataLoader(digits, batch_size=8, shuffle=True)
loader.load_state_dict(checkpoint)
assert before + train(loader) == len(digits)
for _ in range(4):
    train(loader)

accuracy = (model(x[1500:]).argmax(1) == y[1500:]).float().mean()
print(f"Test accuracy: {accuracy:.1%}, at a batch size of {loader.batch_size}")
assert accuracy > 0.85
