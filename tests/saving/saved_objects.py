"""Small objects with the kinds of state that checkpoints meet."""

import torch
from torch import nn

import emberjit
from emberjit.saving import SaveableObject, SaveSpec


class Dense(emberjit.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 2))

    def call(self, x):
        return x @ self.kernel


class Partitioned:
    """A 6 by 4 variable in blocks, of which this object may have only some."""

    def __init__(self, boxes, fill=None):
        whole = torch.arange(24.0).view(6, 4) if fill is None else torch.full((6, 4), fill)
        self.blocks = {
            f"6 4 {row},{rows}:{column},{columns}": whole[
                row : row + rows, column : column + columns
            ].clone()
            for row, rows, column, columns in boxes
        }

    def saveable_factories(self):
        return {"variable": lambda name: [_Block(*one, name) for one in self.blocks.items()]}


class _Block(SaveableObject):
    def __init__(self, slice_spec, block, name):
        super().__init__(block, [SaveSpec(block, slice_spec, name)], name)

    def restore(self, restored_tensors, restored_shapes):
        assert list(restored_shapes) == [self.op.shape]
        self.op.copy_(restored_tensors[0])


class Counts:
    """A hash table in a dict."""

    def __init__(self, counts=()):
        self.counts = dict(counts)

    def saveable_factories(self):
        return {"table": lambda name: _Table(self, name), "nothing": lambda name: []}


class _Table(SaveableObject):
    def __init__(self, owner, name):
        specs = [
            SaveSpec(
                lambda: torch.tensor(list(owner.counts), dtype=torch.int64), "", f"{name}-keys"
            ),
            SaveSpec(lambda: torch.tensor(list(owner.counts.values())), "", f"{name}-values"),
        ]
        super().__init__(owner, specs, name)

    def restore(self, restored_tensors, restored_shapes):
        self.op.counts = dict(zip(*(tensor.tolist() for tensor in restored_tensors)))


class Stateful:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]
        if isinstance(self.state, str) and self.state == "poison":
            raise ValueError("cannot take poison")


def tied_model(seed, width=3):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)
    )
    model[3].weight = model[0].weight
    return model


def train(model, optimizer, steps=2, schedule=None):
    for _ in range(steps):
        x = torch.randn(5, 3, dtype=next(model.parameters()).dtype)

        def closure(x=x):
            optimizer.zero_grad()
            (loss := model(x).square().sum()).backward()
            return loss

        optimizer.step(closure)
        if schedule is not None:
            schedule.step()
