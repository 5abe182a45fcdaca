"""Trains a small recommender on a stream in which new users and items keep arriving.

    python examples/recommend_from_stream.py [STEPS]

The stream is made up. Each user and item belongs to one of a few genres, which the model is never
told, and users mostly click on items of their own. Every batch is scored before it is trained on.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import emberjit

GENRES, DIM, BATCH = 4, 16, 2048
# So many users and items are active at a time, and so many of each are replaced at every step.
ACTIVE, ARRIVING = 400, 2
MAX_SIZE = 600


def stream(steps):
    """Ids are scattered over all of int64, as hashes of names are."""
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        users, items = torch.randint(ACTIVE, (2, BATCH), generator=generator) + step * ARRIVING
        chance = torch.where(users % GENRES == items % GENRES, 0.95, 0.02)
        clicks = torch.bernoulli(chance, generator=generator)
        yield users * 0x5851F42D4C957F2D, items * 0x2545F4914F6CDD1D, clicks


def small_rows(rows):
    nn.init.normal_(rows, std=0.1)


class Recommender(nn.Module):
    """Those who have left are evicted, and new arrivals take their rows."""

    def __init__(self):
        super().__init__()
        options = {"initializer": small_rows, "max_size": MAX_SIZE, "sparse": True}
        self.users = emberjit.DynamicEmbedding(DIM, **options)
        self.items = emberjit.DynamicEmbedding(DIM, **options)
        self.bias = nn.Parameter(torch.tensor(-1.0))

    def forward(self, users, items):
        return (self.users(users) * self.items(items)).sum(-1) + self.bias


def main(steps=400):
    """Gives the share of the last batch's clicks and non-clicks that were predicted."""
    torch.manual_seed(0)
    model = Recommender()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.2)

    @emberjit.jit(strict=True)
    def train(users, items, clicks):
        scores = model(users, items)
        loss = F.binary_cross_entropy_with_logits(scores, clicks)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item(), ((scores > 0) == clicks).float().mean().item()

    print("step  users so far  users kept   loss  predicted  recordings")
    with torch.sparse.check_sparse_tensor_invariants(False):  # Adagrad warns unless it is told.
        for step, batch in enumerate(stream(steps), 1):
            loss, predicted = train(*batch)
            if step == 1 or step % 40 == 0:
                print(
                    f"{step:4}{ACTIVE + (step - 1) * ARRIVING:14}{len(model.users):12}{loss:7.3f}"
                    f"{predicted:11.1%}{emberjit.stats(train).recordings:12}"
                )
    return predicted


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
