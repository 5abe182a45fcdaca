"""Two equal optimizers fed the same gradients, one of them stepped by a jitted function."""

import torch
from checking import assert_same

import emberjit
from emberjit.ir.tensors import Call
from emberjit.runtime.api import dispatcher_of

# The first is too large for a write to it to be undone.
SHAPES = ((130, 130), (7,), (130, 130))

# The first range in a process fills caches and imports, which a recording would have to cut at.
with torch.profiler.record_function("first"):
    pass


def parameters(shapes=SHAPES, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]


def give_gradients(params, seed):
    torch.manual_seed(seed)
    for param in params:
        param.grad = torch.randn_like(param)


def state_of(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    state = optimizer.state_dict()
    held = [value for own in state["state"].values() for value in own.values()]
    tensors = [*params, *(param.grad for param in params), *held]
    versions = [tensor._version for tensor in tensors if torch.is_tensor(tensor)]
    return tensors, state["param_groups"], versions


def follow(make, steps=5, before=give_gradients, after=None):
    """`make()` gives an optimizer and the function that steps it. Returns the jitted one."""
    (eager, step), (ours, target) = make(), make()
    jitted = emberjit.jit(target, strict=True)
    for number in range(steps):
        seen = []
        for optimizer, function in (eager, step), (ours, jitted):
            before([p for group in optimizer.param_groups for p in group["params"]], number)
            try:
                result = function()
            except (ArithmeticError, RuntimeError) as error:
                result = error
            if after is not None:
                after(optimizer, number)
            seen.append((result, state_of(optimizer)))
        assert_same(*seen)
    return jitted


def last_body(jitted):
    """The newest segment's native calls of kernels, its calls of torch's, and its backups."""
    replay = dispatcher_of(jitted).replays[-1]
    names = replay.run.__globals__
    kept = {id(call.function) for call in replay.segment.graph if isinstance(call, Call)}
    called = [value for value in names.values() if id(value) in kept]
    batches = [value for value in names.values() if type(value).__name__ == "Program"]
    return len(batches), sorted(f.__name__ for f in called), len(replay.segment.backups)
