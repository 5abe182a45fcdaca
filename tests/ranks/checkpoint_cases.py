"""What each rank does in the tests of distributed checkpoints. Some runs in a plain process too."""

import resource
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

from emberjit import Checkpoint, DynamicEmbedding, TensorMap
from emberjit.saving import SaveableObject, SaveSpec, _folders

COLUMNS = torch.arange(10.0).view(5, 2)


def place():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Rows(SaveableObject):
    """This rank's share of 6 numbers."""

    def __init__(self, scale, count=None):
        rank, size = place()
        start, count = 6 // size * rank, count or 6 // size
        self.rows = torch.arange(start, start + count) * scale
        self.slice_spec = f"6 {start},{count}"

    def saveable_factories(self):
        def factory(name):
            self.specs, self.name = [SaveSpec(self.rows, self.slice_spec, name)], name
            return self

        return {"rows": factory}

    def restore(self, restored_tensors, restored_shapes):
        self.rows.copy_(restored_tensors[0])


def objects(seed):
    """Sharded under a process group. With three ranks, the last has nothing of `columns`."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 1))
    model[2].weight = model[0].weight
    columns, replicated = COLUMNS * seed, nn.Sequential(DynamicEmbedding(2), nn.Linear(2, 2))
    replicated(torch.arange(3 + seed))
    if dist.is_initialized():
        mesh = init_device_mesh("cpu", (place()[1],))
        fully_shard(model, mesh=mesh)
        columns = distribute_tensor(columns, mesh, [Shard(1)])
        replicated = nn.parallel.DistributedDataParallel(replicated)
    made = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1), "step": seed}
    made |= {"columns": columns, "replicated": replicated, "rows": Rows(seed)}
    return made | {"map": TensorMap({seed: torch.ones(1, dtype=torch.complex128)})}


def train(state):
    state["optimizer"].zero_grad()
    state["model"](torch.linspace(-1, 1, 10).view(2, 5)).square().sum().backward()
    state["optimizer"].step()


def whole(state):
    replicated = getattr(state["replicated"], "module", state["replicated"])
    tensors = [*state["model"].parameters(), state["columns"], *replicated.state_dict().values()]
    tensors += [one for held in state["optimizer"].state.values() for one in held.values()]
    return [one.full_tensor() if isinstance(one, DTensor) else one for one in tensors]


def save(path, background=False):
    train(state := objects(1))
    future = Checkpoint(state).save(path, background=background)
    for _ in range(3):
        train(state)
    if background:
        future.result()


def restore(path):
    """The next step is that of the run that was saved."""
    train(expected := objects(1))
    for has_stepped in False, True:
        state = objects(2)
        if has_stepped:
            train(state)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*other values")
            Checkpoint(state).restore(path)
        torch.testing.assert_close(whole(state), whole(expected))
    for one in state, expected:
        train(one)
    torch.testing.assert_close(whole(state), whole(expected))
    assert (state["step"], state["map"]) == (1, expected["map"])
    assert torch.equal(state["rows"].rows, expected["rows"].rows)
    assert state["model"][2].weight is state["model"][0].weight


def own_state(path):
    rank = dist.get_rank()
    stage = nn.ModuleDict({str(rank): nn.Linear(1, 1)})
    nn.init.constant_(stage[str(rank)].bias, rank + 5)
    generator = torch.Generator().manual_seed(rank)
    checkpoint = Checkpoint(state := {"random": generator, "position": rank, "stage": stage})
    checkpoint.save(path)
    expected, state["position"] = torch.rand(2, generator=generator), None
    checkpoint.restore(path)
    assert torch.equal(torch.rand(2, generator=generator), expected) and state["position"] == rank


def failures(path):
    """What fails on one rank raises on all, and changes nothing on any."""
    rank = dist.get_rank()
    Checkpoint({"x": torch.ones(2)}).save(path)
    files = sorted(path.iterdir())
    with pytest.raises(TypeError, match="cannot save 'x'"):
        Checkpoint({"x": object() if rank else 1}).save(path)
    with pytest.raises(ValueError, match="no rank has the slice '6 5,1' of 'x/rows'"):
        Checkpoint({"x": Rows(1, 2 if rank else 3)}).save(path)
    with pytest.raises(ValueError, match="cannot save 'x'"):
        mesh = init_device_mesh("cpu", (2,))
        Checkpoint({"x": DTensor.from_local(torch.ones(1), mesh, [Partial()])}).save(path)
    with pytest.raises(FileExistsError, match="it is a file"):
        Checkpoint({"x": 1}).save(path / _folders.INDEX)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20 if rank else limits[0], limits[1]))
    with pytest.raises(OSError, match="File too large"):
        Checkpoint({"x": torch.full((1 << 19,), float(rank))}).save(path)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="mismatched 'x'"):
        Checkpoint({"x": (x := torch.zeros(2 + rank))}).restore(path)
    assert not x.any() and sorted(path.iterdir()) == files
    assert Checkpoint({"x": None}).restore(path)["x"].tolist() == [1, 1]
