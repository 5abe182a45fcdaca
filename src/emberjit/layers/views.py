"""`torch_params` and `summary`: two ways to look at a layer's weights."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from emberjit.layers.building import warn_if_unbuilt
from emberjit.layers.state import (
    LayerState,
    describe,
    distinct_entries,
    is_trainable,
    modules_in,
    parameters_of,
    unbuilt,
)


class LiveParameters(nn.ParameterDict):
    """A layer's parameters by path, looked up at each use."""

    def __init__(self, layer: LayerState) -> None:
        nn.Module.__init__(self)
        vars(self)["_layer"] = layer

    @property
    def _keys(self) -> dict[str, Any]:  # type: ignore[override]
        return parameters_of(vars(self)["_layer"])

    @property
    def _parameters(self) -> dict[str, Any]:
        return dict(vars(self)["_layer"].named_parameters())

    @_parameters.setter
    def _parameters(self, empty: object) -> None:
        """`nn.Module.__init__` sets it."""

    def __getitem__(self, key: str) -> Any:
        return self._keys[key]

    def __getattr__(self, name: str) -> Any:
        weights = self._keys if "_layer" in vars(self) else {}
        return weights[name] if name in weights else super().__getattr__(name)

    def items(self) -> Any:
        return self._keys.items()

    def values(self) -> Any:
        warn_if_unbuilt(vars(self)["_layer"])
        return self._keys.values()

    def copy(self) -> Any:
        """A plain dict, since the keys of a `ParameterDict` can have no dots."""
        return self._keys

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (vars(self)["_layer"], "torch_params")

    def _refuse(self, *args: Any) -> NoReturn:
        raise TypeError("torch_params is a view: set or delete the layer's attribute instead")

    __setitem__ = __delitem__ = _refuse


def summary_of(layer: LayerState) -> str:
    weights = distinct_entries(layer)
    rows = [("Path", "Type", "Shape", "Params", "Trainable")]
    for prefix, module in modules_in(layer):
        kind = type(module).__name__
        if isinstance(module, LayerState):
            kind = f"{module.name} ({kind})"
        own = [entry for entry in weights if entry.path.startswith(prefix)]
        count = f"{sum(entry.tensor.numel() for entry in own):,}"
        if prefix:
            rows.append(
                (prefix[:-1], kind, "", count if unbuilt(module) is None else "unbuilt", "")
            )
        below = tuple(inner for inner, _ in modules_in(module, prefix) if inner != prefix)
        for entry in own:
            if not entry.path.startswith(below):
                tensor, trains = entry.tensor, "yes" if is_trainable(layer, entry) else "no"
                dtype = str(tensor.dtype).removeprefix("torch.")
                rows.append(
                    (entry.path, dtype, str(tuple(tensor.shape)), f"{tensor.numel():,}", trains)
                )
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<<><", widths)
        ).rstrip()
        for row in rows
    ]
    rule = "-" * len(lines[0])
    total = sum(entry.tensor.numel() for entry in weights)
    trainable = sum(entry.tensor.numel() for entry in weights if is_trainable(layer, entry))
    counts = {"Total": total, "Trainable": trainable, "Non-trainable": total - trainable}
    totals = [f"{name} params: {count:,}" for name, count in counts.items()]
    title = describe(layer)
    return "\n".join([title[0].upper() + title[1:], lines[0], rule, *lines[1:], rule, *totals])
