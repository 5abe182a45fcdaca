"""Damages checkpoints at random. Each is refused by name and changes nothing, or else restores.

PYTHONPATH=tests/saving python -m checkpoint_fuzzing [COUNT]
"""

import collections
import copy
import json
import random
import struct
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash
from saved_objects import Counts, Partitioned, Stateful, tied_model, train
from stored_state import awkward_tensors, awkward_values

from emberjit import Checkpoint, DynamicEmbedding, TensorMap
from emberjit.saving._summaries import summarise

ODDITIES = [
    *(None, True, -1, 0, 1, 2, 3, 7, 1 << 31, 1 << 61, 1 << 70, 0.5, "", "x", "\ud800", "meta"),
    *("bool", "qint8", "complex128", "cuda:9", "sparse_csr", "dataclass", "builtins:object", "O"),
    *([], [0], [1 << 40], [1 << 40, 1 << 40], [0, 1 << 50], [[]], {}, {"tuple": []}, {"dict": []}),
]


def objects(seed):
    model, table = tied_model(seed), DynamicEmbedding(2)
    train(model[0], optimizer := torch.optim.Adam(model[0].parameters()), 1)
    table(torch.arange(2 + seed))
    made = {"model": model, "optimizer": optimizer, "table": table, "step": seed}
    made["generators"] = [torch.Generator(), np.random.default_rng(seed)]
    made |= {"rows": Partitioned([(0, 1 + seed, 0, 4), (1 + seed, 5 - seed, 0, 4)])}
    made |= {"counts": Counts({seed: 1.0}), "map": TensorMap({"a": torch.ones(2), 1: torch.eye(2)})}
    return made | {"array": np.zeros(2), "inside": Stateful(None), "rest": None}


def with_document(entries, document, path, label="checkpoint 1"):
    """A file with good checksums, written from the format's description alone."""
    text = torch.frombuffer(bytearray(json.dumps(document).encode()), dtype=torch.uint8)
    data = safetensors.torch.save(entries | {"emberjit.document": text}, {"emberjit": label})
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    first, last = (start + at for at in header.pop("emberjit.checksums")["data_offsets"])
    spans = sorted(one["data_offsets"] for one in header.values())
    blocks = [data[:start], *(data[start + a : start + b] for a, b in spans if b > a)]
    sums = struct.pack(f"<{len(blocks)}Q", *map(xxhash.xxh3_64_intdigest, blocks))
    path.write_bytes(data[:first] + sums + data[last:])


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def damage_bytes(data, chance):
    at = chance.randrange(len(data))
    flipped = bytes([data[at] ^ 1 << chance.randrange(8)])
    return chance.choice(
        [data[:at], data + flipped, data[:at] + data[at + 1 :]]
        + [data[:at] + flipped + data[at + 1 :]] * 5
    )


def damage_document(text, chance):
    document = json.loads(text)
    every = list(places(document))
    holder, key = chance.choice(every)
    other, other_key = chance.choice(every)
    action = chance.random()
    if action < 0.15:
        del holder[key]
    elif action < 0.25 and isinstance(holder, dict):
        name = chance.choice(["conj", "neg", "offset", "device", "kind", "same", "requires_grad"])
        holder[name] = chance.choice([True, 0, "meta", "nested", "step"])
    else:
        alike = [one[at] for one, at in every if type(one[at]) is type(holder[key])]
        value = chance.choice([chance.choice(ODDITIES), chance.choice(alike), other[other_key]])
        holder[key] = copy.deepcopy(value)
    return document


def damage_entry(entries, chance):
    """Indices, positions and sizes are in tensors too."""
    names = [name for name, one in entries.items() if one.numel() and not one.is_floating_point()]
    changed = entries[name := chance.choice(names)].clone()
    data = changed.view(-1).view(torch.uint8)
    data[chance.randrange(len(data))] = chance.choice([0, 1, 2, 127, 255])
    return entries | {name: changed}


def fuzz(folder, count, seed=0):
    good, path, chance = folder / "good", folder / "damaged", random.Random(seed)
    Checkpoint(objects(1) | {"rest": [awkward_tensors(), awkward_values()]}).save(good)
    data, entries = good.read_bytes(), safetensors.torch.load_file(good)
    text = entries["emberjit.document"].numpy().tobytes()
    with_document(entries, json.loads(text), path)
    assert Checkpoint(objects(0)).restore(path)["step"] == 1
    outcomes, target = collections.Counter(), objects(0)
    weight = target["model"][0].weight.detach().clone()
    for n in range(count):
        if n % 4 == 0:
            path.write_bytes(damage_bytes(data, chance))
        elif n % 16 == 1:
            with_document(damage_entry(entries, chance), json.loads(text), path)
        else:
            with_document(entries, damage_document(text, chance), path)
        try:
            str(summarise(path)) if n % 4 == 2 else None
            Checkpoint(target).restore(path, partial=n % 8 == 3)
        except ValueError as error:
            assert str(path) in str(error), (n, error)
            assert target["step"] == 0 and torch.equal(target["model"][0].weight, weight), n
            assert target["counts"].counts == {0: 1.0} and len(target["table"]) == 2, n
            outcomes["refused"] += 1
        else:
            assert n % 4, f"damage {n} went unseen"
            outcomes["restored"] += 1
            target = objects(0)
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        print(dict(fuzz(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 10_000, seed=1)))
