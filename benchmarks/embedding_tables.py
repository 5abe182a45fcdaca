"""Times DynamicEmbedding beside TensorFlow's DenseHashTable and a plain nn.Embedding.

    python benchmarks/embedding_tables.py [--sizes 1000000 10000000] [--only emberjit torch]

Each table is measured in a fresh process, with its library's default threads. Times are nanoseconds
for each id: the median over batches, and for filling the median of whole runs from an empty table.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from time import perf_counter

import numpy as np

BATCH, DIM, BATCHES, FILLS = 65_536, 32, 40, 3
random = np.random.default_rng(0)


def random_ids(size):
    return random.integers(-(2**63), 2**63 - 1, size, dtype=np.int64)


def pieces(ids, convert):
    return [convert(ids[start : start + BATCH]) for start in range(0, len(ids), BATCH)]


def per_id(function, ids, convert):
    """On batches that are drawn uniformly from the ids, each anew."""
    times = []
    for batch in [convert(random.choice(ids, BATCH)) for _ in range(BATCHES)]:
        start = perf_counter()
        function(batch)
        times.append(perf_counter() - start)
    return statistics.median(times) / BATCH * 1e9


def filled(new_table, ids, convert):
    """A table with the ids, and the time that inserting them takes, its growth included."""
    rows = random.standard_normal((BATCH, DIM), dtype=np.float32)
    whole, rest = convert(rows), convert(rows[: len(ids) % BATCH])
    batches, times = pieces(ids, convert), []
    for _ in range(FILLS):
        table = None
        start = perf_counter()
        table = new_table()
        for batch in batches:
            table.insert(batch, whole if len(batch) == BATCH else rest)
        times.append(perf_counter() - start)
    return table, statistics.median(times) / len(ids) * 1e9


def common(new_table, look_up, ids, convert):
    table, insert = filled(new_table, ids, convert)
    rows = convert(random.standard_normal((BATCH, DIM), dtype=np.float32))
    return table, {
        "insert": insert,
        "lookup": per_id(lambda batch: look_up(table, batch), ids, convert),
        "overwrite": per_id(lambda batch: table.insert(batch, rows), ids, convert),
    }


def training_step(table, ids):
    import torch

    optimizer = torch.optim.Adagrad(table.parameters())

    def step(batch):
        optimizer.zero_grad()
        table(batch).square().sum().backward()
        optimizer.step()

    with torch.sparse.check_sparse_tensor_invariants(False):
        return per_id(step, ids, torch.from_numpy)


def resident(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024


def memory(new_table, ids):
    """Over that of the rows: what filling adds to the process, at its end and at its peak."""
    import torch

    batches, rows = pieces(ids, torch.from_numpy), torch.ones(BATCH, DIM)
    warm = new_table()
    warm.insert(batches[0], rows), warm.insert(batches[1], rows)  # This loads LLVM.
    del warm
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    before, table = resident("VmRSS"), new_table()
    for batch in batches:
        table.insert(batch, rows[: len(batch)])
    fields = {"memory": "VmRSS", "peak memory": "VmHWM"}
    return {name: (resident(one) - before) / table.weight.nbytes for name, one in fields.items()}


def measure_emberjit(size, max_size=None):
    import torch

    import emberjit

    def new_table():
        return emberjit.DynamicEmbedding(DIM, sparse=True, max_size=max_size)

    ids, convert = random_ids(size), torch.from_numpy
    figures = memory(new_table, ids) if sys.platform == "linux" else {}
    table, times = common(new_table, lambda table, batch: table(batch), ids, convert)
    # Twice over, each id gives way to a multiple of 2**32.
    rows = torch.ones(BATCH, DIM)
    for turn in range(2):
        old, ids = ids, np.arange(turn * size, (turn + 1) * size) << 32
        for gone, new in zip(pieces(old, convert), pieces(ids, convert)):
            table.erase(gone)
            table.insert(new, rows[: len(new)])
    times["lookup of patterned ids, after erases"] = per_id(table, ids, convert)
    times["Adagrad step"] = training_step(table, ids)
    return times | figures


def measure_torch(size):
    import torch

    table = torch.nn.Embedding.from_pretrained(torch.ones(size, DIM), freeze=False, sparse=True)
    ids = np.arange(size)
    lookup = per_id(table, ids, torch.from_numpy)
    return {"lookup": lookup, "Adagrad step": training_step(table, ids)}


def measure_tensorflow(size):
    import tensorflow as tf

    def new_table():
        return tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, [0.0] * DIM, -1, -2)

    return common(new_table, lambda table, ids: table.lookup(ids), random_ids(size), tf.constant)[1]


TABLES = {
    "emberjit": measure_emberjit,
    "bounded": lambda size: measure_emberjit(size, max_size=size),
    "tensorflow": measure_tensorflow,
    "torch": measure_torch,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.sizes) < 2 * BATCH:
        parser.error(f"a size must be at least two batches, {2 * BATCH}")
    if options.worker:
        print(json.dumps(TABLES[options.only[0]](options.sizes[0])))
        return
    for size in options.sizes:
        columns = {}
        for name in options.only:
            command = [sys.executable, __file__, "--worker", "--only", name, "--sizes", str(size)]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            columns[name] = json.loads(output)
        print(f"\n{f'{size:,} ids':40}" + "".join(f"{name:>12}" for name in columns))
        for row in dict.fromkeys(row for column in columns.values() for row in column):
            cells = (f"{one[row]:12.2f}" if row in one else " " * 12 for one in columns.values())
            print(f"{row:40}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
