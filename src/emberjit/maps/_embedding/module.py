"""The public class. No segment holds a change to a table, so no retry can repeat one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, cast

import torch
from torch import nn

from emberjit.backends.cpu.tables import buckets
from emberjit.backends.cpu.tables.rows import DTYPES
from emberjit.ir import torch_private
from emberjit.maps._embedding import arguments, ddp, lookups, optimizers
from emberjit.maps._embedding.saveables import TableSaveable
from emberjit.maps._embedding.table import KEYS, OWNER, SEEDS, Initializer, Table
from emberjit.recorder.table import opaque
from emberjit.saving._changes import changing_state

_INT64 = torch.iinfo(torch.int64)
F = TypeVar("F", bound=Callable[..., Any])


def _uncompiled(method: F) -> F:
    """Under `jit` a call of the method is a cut, and under torch.compile a graph break."""

    @opaque
    def call(*args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(method)(*args, **keywords)  # type: ignore[no-untyped-call]
        return method(*args, **keywords)

    return cast(F, functools.wraps(method)(call))


class DynamicEmbedding(nn.Module):
    """A trainable table with a row of `dim` numbers for each int64 id that it has seen.

    In training mode an unseen id gets a new row. In eval mode it gets zeros, and nothing changes.

    >>> table = DynamicEmbedding(4, initializer=nn.init.ones_, sparse=True)
    >>> optimizer = torch.optim.SGD(table.parameters(), lr=0.25)
    >>> table(torch.tensor([2**62, -7, 2**62])).sum().backward()
    >>> optimizer.step()
    >>> table.eval()(torch.tensor([2**62, -7, 0]))[:, 0].tolist(), len(table)
    ([0.5, 0.75, 0.0], 2)

    Args:
        dim: The length of a row.
        initializer: Fills a tensor of new rows, as the functions of `torch.nn.init` do, or returns
            one of its shape. The default is the standard normal distribution.
        max_size: The most ids to keep. The least recently used make room for new ones.
        sparse: Whether the gradient of `weight` is a sparse tensor.
        padding_id: An id that is never stored, gives zeros, and is left out of bags.
    """

    # Pickles name the class, so they name it where it will always be.
    __module__ = "emberjit"

    weight: nn.Parameter

    @_uncompiled
    def __init__(
        self,
        dim: int,
        *,
        initializer: Initializer | None = None,
        max_size: int | None = None,
        sparse: bool = False,
        padding_id: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self.dim = arguments.integer("dim", dim, 1, buckets.MOST_ROWS)
        if max_size is not None:
            max_size = arguments.integer("max_size", max_size, 1, _INT64.max)
        if padding_id is not None:
            padding_id = arguments.integer("padding_id", padding_id, _INT64.min, _INT64.max)
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be callable, not {type(initializer).__name__}")
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype}")
        self.initializer, self.sparse = initializer, bool(sparse)
        with changing_state():
            self.weight = nn.Parameter(torch.empty((0, self.dim), dtype=dtype, device=device))
        self._adopt(Table(max_size, padding_id, int(torch.randint(SEEDS, (), device="cpu"))))

    def _adopt(self, table: Table) -> None:
        self._table = table
        setattr(self.weight, OWNER, table)
        optimizers.watch_optimizers()
        ddp.watch_wrapping()

    @property
    def max_size(self) -> int | None:
        return self._table.index.max_size

    @property
    def padding_id(self) -> int | None:
        return self._table.index.padding_id

    @_uncompiled
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of ids of any shape, in a new last dimension."""
        with self._using() as weight:
            flat = self._flat(ids, weight)
            return lookups.look_up(*self._rows_of(weight, flat), tuple(ids.shape))

    @_uncompiled
    def bag(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        mode: str = "mean",
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The "sum", "mean" or "max" of each bag's rows, as `nn.EmbeddingBag` gives them.

        A bag is a row of two-dimensional `ids`, or else starts at each of the `offsets`.

        >>> table = DynamicEmbedding(1, initializer=nn.init.ones_)
        >>> table.bag(torch.tensor([7, 8, 9]), torch.tensor([0, 2]), "sum").tolist()
        [[2.0], [1.0]]
        """
        with self._using() as weight:
            flat = self._flat(ids, weight)
            bags = arguments.bags(ids, offsets, mode, per_sample_weights, weight)
            return lookups.pool(*self._rows_of(weight, flat), bags)

    @_uncompiled
    def insert(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Set the rows of ids, old or new, in either mode. Of two for one id the last wins.

        >>> table = DynamicEmbedding(2)
        >>> table.insert(torch.tensor([5]), torch.tensor([[1.0, 2.0]]))
        >>> table(torch.tensor(5)).tolist()
        [1.0, 2.0]
        """
        flat = arguments.flat_integers("ids", ids)
        values = arguments.flat_rows(rows, ids, self.dim)
        if self.padding_id is not None and (flat == self.padding_id).any():
            raise ValueError(f"the padding_id, {self.padding_id}, cannot have a row")
        with self._using() as weight:
            self._table.insert(weight, flat, values)

    @_uncompiled
    def erase(self, ids: torch.Tensor) -> None:
        """Forget those of the ids that are present, with their gradients and optimizer state.

        >>> table = DynamicEmbedding(2)
        >>> table.insert(torch.tensor([5, 6]), torch.zeros(2, 2))
        >>> table.erase(torch.tensor([4, 5]))
        >>> table.keys()
        tensor([6])
        """
        flat = arguments.flat_integers("ids", ids)
        with self._using() as weight:
            self._table.erase(weight, flat)

    @_uncompiled
    def contains(self, ids: torch.Tensor) -> torch.Tensor:
        """Whether each id has a row. This is not a use of it.

        >>> DynamicEmbedding(2).contains(torch.tensor([1, 2]))
        tensor([False, False])
        """
        with self._using() as weight:
            flat = arguments.flat_integers("ids", ids, weight.device)
            return (self._table.find(flat) >= 0).view(ids.shape).to(ids.device)

    @_uncompiled
    def keys(self) -> torch.Tensor:
        """All ids, in the order of their rows.

        >>> DynamicEmbedding(2).keys()
        tensor([], dtype=torch.int64)
        """
        with self._using() as weight:
            return self._table.index.keys().to(weight.device)

    @_uncompiled
    def __len__(self) -> int:
        with self._table.lock:
            return len(self._table.index)

    def __bool__(self) -> bool:
        return True

    def extra_repr(self) -> str:
        options = {"max_size": self.max_size, "padding_id": self.padding_id}
        given = [f"{name}={value}" for name, value in options.items() if value is not None]
        return ", ".join([str(self.dim), *given, *["sparse=True"] * self.sparse])

    @contextlib.contextmanager
    def _using(self) -> Iterator[torch.Tensor]:
        """Lock the table, and give the weight, which other code may have replaced."""
        table = self._table
        if torch_private.is_tracing() or torch_private.is_transformed():
            raise RuntimeError("a DynamicEmbedding cannot run under torch.jit.trace or torch.func")
        if vars(self).get(torch_private.FSDP_MARK):
            raise RuntimeError("a DynamicEmbedding cannot be in a module that FSDP manages")
        with table.lock:
            weight = self.weight
            if weight.shape != (table.index.length, self.dim):
                raise RuntimeError(
                    f"this DynamicEmbedding has {table.index.length:,} rows of {self.dim}, but its"
                    f" weight was given the shape {tuple(weight.shape)}"
                )
            owner = getattr(weight, OWNER, None)
            if owner is not table and isinstance(weight, nn.Parameter):
                if isinstance(owner, Table):
                    raise RuntimeError(
                        "two DynamicEmbeddings cannot share a weight: share the table"
                    )
                setattr(weight, OWNER, table)
            yield weight

    def _flat(self, ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """A lookup that may add ids needs them on the CPU, where the index decides."""
        return arguments.flat_integers("ids", ids, None if self.training else weight.device)

    def _rows_of(
        self, weight: torch.Tensor, ids: torch.Tensor
    ) -> tuple[lookups.Source, torch.Tensor]:
        table = self._table
        ddp.before_lookup(table)
        if self.training:
            rows, ticket = table.use(weight, ids, self.initializer)
        else:
            rows, ticket = table.find(ids), None
        return lookups.Source(table, weight, self.sparse, ticket), rows

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        yield from super().named_parameters(prefix, recurse, remove_duplicate)
        if not recurse and (stand_in := ddp.stand_in_for(self)) is not None:
            yield "stand_in", stand_in

    def saveable_factories(self) -> dict[str, Callable[..., TableSaveable]]:
        """How `emberjit.Checkpoint` and `emberjit.save` store the table."""
        return {"table": functools.partial(TableSaveable, self)}

    @_uncompiled
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with self._table.lock:
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination.update({prefix + key: one for key, one in self._table.dump().items()})

    @_uncompiled
    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = ("weight", *KEYS)
        stored = {key: state_dict.pop(prefix + key) for key in keys if prefix + key in state_dict}
        missing = [prefix + key for key in keys if key not in stored]
        missing_keys += missing
        try:
            if stored and missing:
                raise ValueError(f"it loads whole or not at all, and lacks {', '.join(missing)}")
            if stored:
                self._load(stored, local_metadata.get("assign_to_params_buffers", False))
        except ValueError as error:
            error_msgs.append(f"cannot load the DynamicEmbedding of {prefix}weight: {error}")
        # torch runs the hooks and loads what a subclass has added.
        state_dict[prefix + "weight"] = self.weight
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, stored: dict[str, Any], assigns: bool) -> None:
        weight, rows = self.weight, stored["weight"]
        if assigns and isinstance(rows, torch.Tensor) and rows.dtype in DTYPES:
            weight = nn.Parameter(rows.new_empty((0, self.dim)), weight.requires_grad)
        with self._table.lock:
            self._table.load(weight, stored, rows)
            self.weight = weight
            self._adopt(self._table)

    def __copy__(self) -> Self:
        """It shares the weight, so it must share the ids too."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        settings = {"max_size": self.max_size, "padding_id": self.padding_id}
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        with self._table.lock:
            return state | {"_table": settings | self._table.dump()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        stored = state["_table"]
        table = Table(stored["max_size"], stored["padding_id"], 0)
        table.restore(stored, len(self.weight))
        self._adopt(table)
