"""`Layer`: its public methods, and the places where torch's protocols reach the rest."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import Parameter

from emberjit.bytecode.primitives import natively
from emberjit.layers import building, creation, loading, losses, stateless, tracking
from emberjit.layers.calls import CALL, call_layer
from emberjit.layers.containers import Container, tracked
from emberjit.layers.keras_models import watch_wrappers
from emberjit.layers.penalties import Penalty
from emberjit.layers.scopes import fitted, open_scope, watch_buffers
from emberjit.layers.signatures import Signature, read_signature
from emberjit.layers.state import (
    TRANSIENT,
    Entry,
    LayerState,
    describe,
    distinct_entries,
    entries,
    is_trainable,
    ordered_slots,
    parameters_of,
    renew,
    unbuilt,
)
from emberjit.layers.views import LiveParameters, summary_of
from emberjit.layers.weights import assign, is_equipped, unequip

HIDDEN_FRAMES = True


class Layer(LayerState):
    """A module that makes its weights when it first sees its input, as a Keras layer does.

    A subclass writes `call`, and `build` if its weights depend on shapes. `dtype` and `device` are
    those of the weights that it makes.

    >>> import emberjit, torch
    >>> class Dense(emberjit.Layer):
    ...     def __init__(self, units):
    ...         super().__init__()
    ...         self.units = units
    ...     def build(self, input_shape):
    ...         self.kernel = self.add_weight((input_shape[-1], self.units))
    ...     def call(self, x):
    ...         return x @ self.kernel
    >>> layer = Dense(2)
    >>> layer(torch.ones(5, 3)).shape, layer.count_params(), list(layer.state_dict())
    (torch.Size([5, 2]), 6, ['kernel'])
    """

    __module__ = "emberjit"
    _layer_signature: ClassVar[Signature]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not building.is_managed(cls.build):
            cls.build = building.managed(cls.build)  # type: ignore[method-assign]
        if cls.compute_mask is not Layer.compute_mask and not any(
            "supports_masking" in vars(base) for base in cls.__mro__ if base is not LayerState
        ):
            cls.supports_masking = True
        cls._layer_signature = read_signature(cls.call, is_bound=False)

    def __init__(
        self,
        *,
        name: str | None = None,
        trainable: bool = True,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise ValueError(f"a layer's name must be a string, not {name!r}")
        if not isinstance(trainable, bool):
            raise ValueError(f"a layer's trainable must be True or False, not {trainable!r}")
        super().__init__()
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__)
        vars(self).update(
            name=words.lower() if name is None else name,
            dtype=torch.get_default_dtype() if dtype is None else creation.dtype_for(dtype),
            device=torch.get_default_device() if device is None else torch.device(device),
            _layer_trainable=trainable,
            _layer_members={},
            _layer_loose=[],
            _layer_waiting=None,
        )
        self._layer_start(built=False)
        self._layer_has_dtype = dtype is not None

    def _layer_start(self, *, built: bool) -> None:
        """Make what a new layer and a copy both lack."""
        renew(self)
        watch_buffers()
        watch_wrappers()
        self.built = built
        for name, value in list(vars(self).items()):
            if name not in _NOT_TRACKED and not name.startswith("_layer_"):
                vars(self)[name] = tracked(value, (self._layer_reference,))
                if isinstance(vars(self)[name], Container) and name in self._modules:
                    self._modules[name] = vars(self)[name]

    # What a subclass writes

    def call(self, *args: Any, **keywords: Any) -> Any:
        """The computation. A parameter named `training` or `mask` is filled in."""
        raise NotImplementedError(f"{describe(self)} has no `call` method")

    @building.managed
    def build(self, input_shape: Any = None, *args: Any, **keywords: Any) -> None:
        """Make the weights. The first call does it, if it has not been done by hand.

        A layer with no `build` of its own builds its sublayers by a call on zeros.
        """
        if type(self).build is Layer.build:
            building.build_on_zeros(self, input_shape)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """The mask of the output, given the first argument and its mask."""
        return previous_mask

    def forward(self, *args: Any, **keywords: Any) -> Any:
        return call_layer(self, args, keywords)

    # Weights

    def add_weight(
        self,
        shape: Iterable[int] | None = None,
        initializer: str | Callable[..., Any] | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        trainable: bool = True,
        regularizer: Penalty = None,
        constraint: Penalty = None,
        name: str | None = None,
    ) -> nn.Parameter:
        """Make a weight, which has `assign`, `assign_add` and `assign_sub`.

        By default it is a scalar of the layer's dtype, from `"glorot_uniform"` if that is a float's
        and else of zeros. The result of `regularizer(weight)` is among the `losses`, and the weight
        becomes `constraint(weight)` after each step of a torch optimizer.
        """
        _require_initialized(self)
        weight: nn.Parameter = natively(
            creation.add_weight,
            self,
            shape,
            initializer,
            dtype,
            trainable,
            regularizer,
            constraint,
            name,
        )
        return weight

    @property
    def weights(self) -> list[Tensor]:
        """The layer's own and then its sublayers', each once, adopted modules' buffers included."""
        return [entry.tensor for entry in _listed(self)]

    @property
    def trainable_weights(self) -> list[Tensor]:
        building.warn_if_unbuilt(self)
        return [entry.tensor for entry in _listed(self) if is_trainable(self, entry)]

    @property
    def non_trainable_weights(self) -> list[Tensor]:
        return [entry.tensor for entry in _listed(self) if not is_trainable(self, entry)]

    variables = weights
    trainable_variables = trainable_weights
    non_trainable_variables = non_trainable_weights

    @property
    def torch_params(self) -> nn.ParameterDict:
        """The parameters by path, as they are at each use. It cannot be written."""
        return LiveParameters(self)

    @property
    def trainable(self) -> bool:
        """Setting it freezes or thaws the layer and all that is in it."""
        return self._layer_trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        tracking.set_own_trainable(self, bool(trainable))

    def get_weights(self) -> list[np.ndarray[Any, Any]]:
        """Copies of `weights` as NumPy arrays. bfloat16, which NumPy lacks, becomes float32."""
        return [
            weight.to("cpu", torch.float32 if weight.dtype is torch.bfloat16 else None, copy=True)
            .detach()
            .numpy()
            for weight in self.weights
        ]

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Assign a value to each of `weights`: to all of them, or on an error to none."""
        building.require_built(self)
        pairs = stateless.paired(self, _listed(self), weights, "weights")
        # A value may be another of the weights.
        for weight, value in [(weight, fitted(weight, value).clone()) for weight, value in pairs]:
            assign(weight, value)

    def count_params(self) -> int:
        """The number of elements in `weights`."""
        building.require_built(self)
        return sum(entry.tensor.numel() for entry in distinct_entries(self))

    def summary(self, print_fn: Callable[[str], object] = print) -> str:
        """Print a table of the sublayers and weights, and return it."""
        building.require_built(self)
        print_fn(table := summary_of(self))
        return table

    # Losses and stateless calls

    def add_loss(self, loss: Tensor | Iterable[Tensor]) -> None:
        """Add to `losses`, until the next outermost call."""
        losses.add_loss(self, loss)

    @property
    def losses(self) -> list[Tensor]:
        """What the last call added, here and in sublayers, and then the regularizers' values."""
        return losses.losses_of(self)

    def stateless_call(
        self,
        trainable_variables: Iterable[Any],
        non_trainable_variables: Iterable[Any],
        *args: Any,
        return_losses: bool = False,
        **keywords: Any,
    ) -> tuple[Any, ...]:
        """Call with other values for the weights, and change nothing.

        Returns the outputs, the new values of `non_trainable_weights`, and the losses if asked.
        """
        return stateless.stateless_call(
            self, trainable_variables, non_trainable_variables, args, keywords, return_losses
        )

    # torch's protocols

    @property
    def training(self) -> bool:
        """The explicit `training` of the call in progress, or what `train` and `eval` set."""
        call = CALL.get(None)
        return bool(vars(self)["training"] if call is None or call[0] is None else call[0])

    @training.setter
    def training(self, training: bool) -> None:
        vars(self)["training"] = training

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__
        if "_modules" not in state:
            if name.startswith("_layer_") or name in ("built", "name"):
                _require_initialized(self)
            return super().__getattr__(name)
        if name in state["_modules"]:
            return state["_modules"][name]
        if name not in state["_parameters"]:
            return super().__getattr__(name)
        weight, scope = state["_parameters"][name], open_scope()
        if (type(weight) is Parameter and scope is None) or weight is None:
            return weight
        return weight if CALL.get(None) is None else stateless.stand_in(weight, scope)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_layer_key" not in self.__dict__ or name in _NOT_TRACKED:
            super().__setattr__(name, value)
        elif name == "built":
            building.set_built(self, bool(value), has_build=type(self).build is not Layer.build)
        else:
            tracking.set_attribute(self, name, value)

    def __delattr__(self, name: str) -> None:
        tracking.delete_attribute(self, name)

    def _layer_changed(self, arrivals: list[Any], *, deep: bool) -> None:
        tracking.update(self, arrivals, deep=deep)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        tracking.update(self, [] if param is None else [self._parameters[name]])

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        is_new = name not in self._buffers
        if is_new and isinstance(tensor, Tensor) and not self.built:
            tensor = tracking.placed(self, tensor)
        super().register_buffer(name, tensor, persistent)
        if is_new:
            tracking.equip_all(self)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        tracking.update(self, [] if module is None else [self._modules[name]])

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Those of `weights` that are no buffers. It raises if they do not all exist yet."""
        return iter([weight for _, weight in self.named_parameters(recurse=recurse)])

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        if not recurse:
            with loading.quietly(self) if unbuilt(self) is None else contextlib.nullcontext():
                return iter(list(super().named_parameters(prefix, recurse, remove_duplicate)))
        building.require_built(self, warn=True)
        found = parameters_of(self, remove_duplicate=remove_duplicate)
        return iter([(f"{prefix}.{path}" if prefix else path, one) for path, one in found.items()])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Weights that do not exist yet have no gradients to clear."""
        for weight in parameters_of(self).values():
            if set_to_none:
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.detach_().zero_()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """As torch's, but a weight that was declared not trainable stays so."""
        for path, member in ordered_slots(self):
            options = self._layer_members.get(path)
            member.requires_grad_(requires_grad and (options is None or options["trainable"]))
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        later = tracking.converted_sample(self, fn)
        for entry in entries(self):
            unequip(entry.tensor)
        try:
            with loading.quietly(self):
                super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            tracking.restore_options(self)
            tracking.equip_all(self)
        vars(self).update(dtype=later.dtype, device=later.device)
        loading.convert_waiting(self, fn)
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As torch's. An unbuilt layer keeps the values, and takes them when it builds."""
        for entry in entries(self):
            unequip(entry.tensor)
        try:
            return loading.load(self, state_dict, strict, assign)
        finally:
            tracking.equip_all(self)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        assigns = local_metadata.get("assign_to_params_buffers", False)
        if unbuilt(self) is not None:
            loading.set_aside(self, state_dict, prefix, assigns)
        if assigns:
            loading.declare_incoming(self, state_dict, prefix)
        with loading.quietly(self):
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with loading.quietly(self):
            super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._layer_waiting is not None:
            destination.update(
                (prefix + key, one) for key, one in self._layer_waiting["state"].items()
            )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state = {name: value for name, value in state.items() if name not in TRANSIENT}
        state["_parameters"] = dict(dict.items(self._parameters))
        state["_modules"] = dict(self._modules)
        state["_layer_loose"] = list(self._layer_loose)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._layer_start(built=state["built"])
        tracking.restore_options(self)
        tracking.sort_tables(self)
        tracking.equip_all(self)


Layer._layer_signature = read_signature(Layer.call, is_bound=False)
_NOT_TRACKED = frozenset({*vars(nn.Module()), "__class__", "__dict__"})


def _require_initialized(layer: Layer) -> None:
    if "_layer_key" not in vars(layer):
        raise RuntimeError(f"{type(layer).__name__}.__init__ must call super().__init__() first")


def _listed(layer: Layer) -> list[Entry]:
    """A plain module may have got new tensors since it was adopted."""
    found = distinct_entries(layer)
    if not all(is_equipped(entry.tensor) for entry in found):
        tracking.equip_all(layer)
    return found
