"""Distributed programs, as cases for `rank_pair`."""

import contextlib
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rank_pair import Run, assert_replicated
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

import emberjit

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, *extra):
        super().__init__()
        self.blocks = nn.Sequential(Block(), *extra, Block())
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        return self.head(self.blocks(x)).tanh()


class Branching(Network):
    """Each rank leaves out another block."""

    def forward(self, x):
        return self.head(self.blocks[dist.get_rank()](x)).tanh()


def mesh():
    return DeviceMesh.from_group(dist.group.WORLD, "cpu")


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(run, model, place, hold_back=None):
    """With `hold_back`, a context without synchronisation, each step accumulates two batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        if hold_back is not None:
            with hold_back():
                model(x.flip(1)).square().mean().backward()
        loss = model(x).square().mean()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=hold_back is None)
        return loss.detach(), whole(norm)

    step = run.jit(step) if place == "step" else step
    for number in run.steps():
        yield step(run.data(number, 4, WIDTH))
    parameters = [whole(parameter.detach()) for parameter in model.parameters()]
    assert_replicated(parameters)
    yield parameters, list(model.buffers())


def data_parallel(run, place, option):
    model = Branching() if option == "find_unused_parameters" else Network(nn.BatchNorm1d(WIDTH))
    model = run.jit(model) if place == "inside" else model
    flags = {} if option == "no_sync" else {option: True}
    model = DistributedDataParallel(model, bucket_cap_mb=0.002, **flags)
    model = run.jit(model) if place == "around" else model
    yield from train(run, model, place, model.no_sync if option == "no_sync" else None)


def reducing_from_hooks(run, owner):
    """Each gradient is summed as it arrives. One branch has an operation with no rule of ours."""
    first, left, right, last = Block(), Block(), nn.Linear(WIDTH, WIDTH), Block()
    parameters = list(nn.ModuleList([first, left, right, last]).parameters())
    accumulators, order = [get_gradient_edge(parameter).node for parameter in parameters], []

    def reduce(number, *gradients):
        order.append(number)
        dist.all_reduce(parameters[number].grad)

    for number, accumulator in enumerate(accumulators):
        if owner == "node":
            accumulator.register_hook(functools.partial(reduce, number))
        else:
            parameters[number].register_post_accumulate_grad_hook(functools.partial(reduce, number))

    @run.jit
    def forward(x):
        hidden = first(x)
        return last(left(hidden) + right(hidden).logcumsumexp(0)).square().mean()

    for number in run.steps():
        forward(run.data(number, 4, WIDTH)).backward()
        yield order, [parameter.grad for parameter in parameters]


def fully_sharded(run, place):
    model = Network()
    if place == "blocks":
        model.blocks = nn.Sequential(*map(run.jit, model.blocks))
    model = run.jit(model) if place == "before" else model
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh())
    model = run.jit(model) if place == "after" else model
    assert isinstance(model, FSDPModule)

    @contextlib.contextmanager
    def hold_back():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    yield from train(run, model, place, hold_back if place == "after" else None)


def tensor_parallel(run, place):
    model = Block()
    parallelize_module(model, mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    model = run.jit(model) if place == "around" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step = run.jit(step) if place == "step" else step
    for _ in run.steps():
        yield step(torch.randn(4, WIDTH))
    yield [whole(parameter.detach()) for parameter in model.parameters()]


def redistribution(run):
    devices = mesh()
    weight = distribute_tensor(torch.randn(6, 4), devices, [Shard(0)]).requires_grad_()

    @run.jit
    def spread(local):
        summed = DTensor.from_local(local.sin() * 2, devices, [Partial()])
        rows = summed.redistribute(devices, [Shard(0)])
        product = (rows * weight).redistribute(placements=[Replicate()])
        return (product.to_local() + 1).relu().sum(), rows.to_local(), repr(product.placements)

    for number in run.steps():
        local = run.data(number, 6, 4).requires_grad_()
        total, rows, placements = spread(local)
        total.backward()
        yield total, rows, placements, local.grad, weight.grad.full_tensor()


def collectives(run):
    @run.jit
    def exchange(x):
        total = x * 2 + 1
        before = total * total
        dist.all_reduce(total)
        largest = x.abs() + 1
        work = dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True)
        meanwhile = x.exp().sum()
        work.wait()
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x + dist.get_rank())
        first = x[1:] - 1
        dist.broadcast(first, 0)
        names = [None, None]
        dist.all_gather_object(names, f"rank {dist.get_rank()}")
        dist.barrier()
        return before, total / 2 + 1, largest * meanwhile, torch.cat(parts) * 3, first * 2, names

    for number in run.steps():
        yield exchange(run.data(number, 3 + number, 4))


def functional_collectives(run):
    @run.jit
    def exchange(x):
        total = functional.all_reduce(x * 2 + 1, "sum", dist.group.WORLD)
        part = functional.all_to_all_single(x.sin() * 3, None, None, dist.group.WORLD)
        raw = torch.ops._c10d_functional.all_reduce(x + 1, "max", dist.group.WORLD.group_name)
        return (total + part).relu() * 2, torch.ops._c10d_functional.wait_tensor(raw) * 2 + 1

    for number in run.steps():
        yield exchange(run.data(number, 4, 4))


def point_to_point(run):
    @run.jit
    def exchange(x):
        peer, first, second = 1 - dist.get_rank(), torch.zeros_like(x), torch.zeros_like(x)
        if peer:
            dist.send(x * 2 + 1, peer)
            dist.recv(first, peer)
        else:
            dist.recv(first, peer)
            dist.send(first * x + 1, peer)
        transfers = [dist.P2POp(dist.isend, x - 1, peer), dist.P2POp(dist.irecv, second, peer)]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        dist.barrier()
        return (first + 1) * second

    for number in run.steps():
        yield exchange(run.data(number, 4))


def failed_checks(run):
    """One rank's index is out of range, between collectives that must each be made once."""
    table = torch.arange(5.0)

    @run.jit
    def look_up(x, index):
        total = x + 1
        dist.all_reduce(total)
        doubled = functional.all_reduce(total * 2, "sum", dist.group.WORLD)
        total.mul_(3)
        try:
            found = table[index] + total
        except IndexError:
            found = -total
        dist.all_reduce(found)
        return found + doubled

    for number in run.steps(9):
        is_bad = number in (3, 5) and run.rank == 0
        yield look_up(run.data(number, 2), torch.tensor([1, 9 if is_bad else 2]))


def watched_update(run):
    """A mode sees the program's calls, and none of those that try a kernel against torch."""
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    update = run.jit(lambda x: x.lerp(x * 3, 0.123) * 2)
    for number in run.steps():
        dist.all_reduce(x := run.data(number, 40))
        with Watching():
            result = update(x)
        yield result, seen, torch.rand(1)


def _optimizing(cls, **options):
    def make(parameters):
        optimizer = cls(parameters, lr=0.03, weight_decay=0.1, **options)
        return optimizer.step, optimizer.param_groups[0]

    return make


def _by_hand(parameters):
    """Layer-wise rates and a running mean that is rebound, with and without `no_grad`."""
    means, group = [torch.zeros_like(parameter) for parameter in parameters], {}

    def update():
        for number, parameter in enumerate(parameters):
            means[number] = means[number] * 0.9 + (parameter.grad - parameter.grad.mean()).tanh()
            direction = means[number] + 0.1 * parameter
            trust = parameter.square().sum().sqrt() / direction.square().sum().sqrt()
            with torch.no_grad():
                parameter.sub_(trust * direction, alpha=group["lr"])

    return update, group


UPDATES = {
    "sgd": _optimizing(torch.optim.SGD, momentum=0.9, nesterov=True),
    "adamw": _optimizing(torch.optim.AdamW),
    "rmsprop": _optimizing(torch.optim.RMSprop, foreach=True, centered=True, momentum=0.5),
    "by_hand": _by_hand,
}


def replicas(name, dtype):
    """Rank 0 replays. Rank 1 in turn records after `backward()`, is eager, and records all."""
    torch.manual_seed(0)
    layers = nn.Linear(37, 501), nn.Tanh(), nn.Linear(501, 1)
    model = DistributedDataParallel(nn.Sequential(*layers).to(getattr(torch, dtype)))
    parameters, run, detours = list(model.parameters()), Run(), []
    update, group = UPDATES[name](parameters)

    def step(x):
        model.zero_grad()
        model(x).square().mean().backward()
        for detour in detours:
            detour()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        update()

    jitted = run.jit(step)
    for number in range(7):
        group["lr"] = 0.03 / (1 + number)
        x, before = run.data(number, 4, 37).to(parameters[0].dtype), emberjit.stats(jitted)
        if run.rank == 1 and number == 4:
            detours.append(lambda: None)
        if run.rank == 1 and number == 6:
            emberjit.reset()
        (step if run.rank == 1 and number == 5 else jitted)(x)
        assert_replicated(parameters)
        if number in (4, 6):
            assert (emberjit.stats(jitted).replayed == before.replayed + 1) == (run.rank == 0)
    if run.rank == 0:
        assert emberjit.stats(jitted).kernels


def _reader_of(parameter, node):
    """The last fused node on the way to a parameter, or True if there is none."""
    if getattr(node, "variable", None) is parameter:
        return True
    for child, _ in node.next_functions:
        if child is not None and (found := _reader_of(parameter, child)):
            return node if found is True and "Fused" in node.name() else found
    return None


def overlap():
    """The last layers' bucket is on its way before the backward of the first layer starts."""
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    run, events = Run(), []
    model = DistributedDataParallel(run.jit(nn.Sequential(*layers)), bucket_cap_mb=4)

    def reduce(state, bucket):
        events.append("bucket")
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, reduce)
    for number in range(3):
        events.clear()
        loss = model(run.data(number, 16, 1024)).sum()
        if number:
            first = _reader_of(layers[0].bias, loss.grad_fn)
            first.register_prehook(lambda grads: events.append("first layer"))
        loss.backward()
    assert events[0] == events[-1] == "bucket" and "first layer" in events
