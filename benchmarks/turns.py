"""Times libraries that each have threads of their own: one process each, taking turns."""

import multiprocessing
import os
import time
from statistics import median

from run import STEADY_HEAP

PAUSE = 0.05  # seconds in which spinning threads fall asleep
TURN = 0.03  # seconds that calls go on for, at least


class Rivals:
    """`steps_of(library)` maps each program's name to its forms, which take a call's number."""

    def __init__(self, steps_of, libraries):
        os.environ |= STEADY_HEAP
        context, self.pipes = multiprocessing.get_context("spawn"), {}
        for library in libraries:
            self.pipes[library], theirs = context.Pipe()
            context.Process(target=serve, args=(steps_of, library, theirs), daemon=True).start()
            theirs.close()
            self.programs = self.pipes[library].recv()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in self.pipes.values():
            pipe.send(None)

    def seconds(self, name, rounds):
        """For each library, the time of a call in each round, in its fastest form."""
        times = {library: [] for library in self.pipes}
        for _ in range(rounds):
            for library, pipe in self.pipes.items():
                time.sleep(PAUSE)
                pipe.send(name)
                times[library].append(pipe.recv())
        return {library: min(zip(*rows), key=median) for library, rows in times.items()}


def serve(steps_of, library, pipe):
    steps = steps_of(library)
    pipe.send(list(steps))
    for name in iter(pipe.recv, None):
        pipe.send(list(map(timed, steps[name])))


def timed(step):
    """The first calls wake the threads and fill the caches."""
    for _ in range(2):
        start, calls = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < TURN:
            step(calls)
            calls += 1
    return spent / calls
