"""Two gloo processes on loopback that run cases eagerly and jitted, and compare the outcomes.

A case takes a `Run`, makes what it needs with `run.jit`, and yields observations from a loop over
`run.steps()`. Both ranks must make eager's collectives in eager's order, whoever is recording.
"""

import contextlib
import datetime
import multiprocessing.connection
import os
import pickle
import socket
import traceback

import torch
import torch.distributed as dist
from checking import assert_same
from conformance.harness import difference, snapshot

import emberjit

STEPS = 5
PATIENCE = datetime.timedelta(seconds=240)


class Run:
    def __init__(self, *, eager=False):
        self.rank, self.eager = dist.get_rank(), eager
        self.jitted = []

    def jit(self, target):
        if self.eager:
            return target
        self.jitted.append(emberjit.jit(target, strict=True))
        return self.jitted[-1]

    def data(self, step, *shape):
        """Another tensor on each rank and at each step."""
        return torch.randn(shape, generator=torch.Generator().manual_seed(2 * step + self.rank))

    def steps(self, count=STEPS):
        """Both ranks only replay in the step before the last. In the last, rank 1 records anew."""
        for step in range(count):
            if step == count - 1 and self.rank == 1:
                emberjit.reset()
            before = list(map(emberjit.stats, self.jitted))
            yield step
            for jitted, old in zip(self.jitted, before) if step == count - 2 else ():
                new = emberjit.stats(jitted)
                assert new.replayed - old.replayed == new.calls - old.calls > 0, emberjit.explain(
                    jitted
                )


def assert_replicated(tensors):
    mine = snapshot([tensor.detach().clone() for tensor in tensors]).tree
    both = [None, None]
    dist.all_gather_object(both, mine)
    assert difference(*both, exact=True) is None, difference(*both, exact=True)


def _collectives():
    """All that this rank has sent so far, native code's included, from torch's flight recorder."""
    dump = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False))
    return {entry["record_id"]: entry for entry in dump.get("entries", ())}


def _observe(case, arguments, run):
    torch.manual_seed(0)
    earlier = _collectives()
    seen = [snapshot(observation) for observation in case(run, *arguments)]
    made = [entry for number, entry in _collectives().items() if number not in earlier]
    # Pickles are sent as bytes, whose number is of no interest.
    return seen, [
        (entry["profiling_name"], entry["input_dtypes"] == ["Byte"] or entry["input_sizes"])
        for entry in made
    ]


def compare(case, *arguments):
    expected, collectives = _observe(case, arguments, Run(eager=True))
    assert expected and collectives
    seen, made = _observe(case, arguments, Run())
    assert made == collectives, (made, collectives)
    assert_same(expected, seen)


def _serve(rank, size, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    os.environ["TORCH_FR_BUFFER_SIZE"] = "1000"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", PATIENCE, world_size=size, rank=rank)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                function(*arguments)
                connection.send(None)
            except Exception:
                connection.send(f"rank {rank}: {traceback.format_exc()}")


class Pair:
    """After a failure the ranks may be out of step, so the next call starts new ones."""

    def __init__(self, new_directory, size=2, method="spawn"):
        self.new_directory, self.size, self.method = new_directory, size, method
        self.processes, self.connections = [], []

    def _start(self):
        context, store = multiprocessing.get_context(self.method), self.new_directory() / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.connections.append(ours)
            self.processes.append(
                context.Process(target=_serve, args=(rank, self.size, store, theirs))
            )
            self.processes[-1].start()
            theirs.close()

    def call(self, function, *arguments):
        if not self.processes:
            self._start()
        waiting = list(self.connections)
        try:
            for connection in waiting:
                connection.send((function, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE.total_seconds())
                assert ready, "the ranks are stuck"
                failure = ready[0].recv()
                assert failure is None, failure
                waiting.remove(ready[0])
        except BaseException:
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []
