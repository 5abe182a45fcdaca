"""Masks. One that a layer computes travels on its output, where Keras's layers find it too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from emberjit.layers.nests import holds_tensors, leaves, mapped, replaced
from emberjit.layers.signatures import Signature, is_mask

HIDDEN_FRAMES = True
_MASK = "_keras_mask"


def _mask_on(tensor: Any) -> Any:
    return getattr(tensor, _MASK, None)


def _is_marked(nest: Any) -> bool:
    """Whether a layer has said what mask a tensor has, be it none."""
    return any(isinstance(leaf, Tensor) and hasattr(leaf, _MASK) for leaf in leaves(nest))


def find_masks(
    signature: Signature, given: Mapping[str, Any], flowing: Any
) -> tuple[dict[str, Any], Any]:
    """The masks that `call` takes and was not given, and the mask of its first input."""
    inputs = [name for name in given if not is_mask(name, given) and holds_tensors(given[name])]
    first = given[inputs[0]] if inputs else None
    found = {}
    if len(inputs) > 1:
        for name in inputs:
            if f"{name}_mask" in signature.names and given.get(f"{name}_mask") is None:
                found[f"{name}_mask"] = mapped(_mask_on, given[name])
    mask = given.get("mask")
    if mask is None:
        is_flowing = flowing is not None and not _is_marked(first)
        mask = flowing if is_flowing else mapped(_mask_on, first)
        if "mask" in signature.names and (is_flowing or len(inputs) == 1):
            found["mask"] = mask
    return found, mask


def attach_masks(layer: Any, inputs: Any, outputs: Any, mask: Any, *, is_flowing: bool) -> Any:
    """A mask that an inner layer has put on an output stays.

    While a mask is flowing down, an output that has none is marked so, to keep that one from it.
    """
    tensors = [leaf for leaf in leaves(outputs) if isinstance(leaf, Tensor)]
    if all(_mask_on(tensor) is not None for tensor in tensors):
        return outputs
    computed = layer.compute_mask(inputs, mask)
    if computed is None and not is_flowing:
        return outputs
    masks = [None] * len(leaves(outputs)) if computed is None else leaves(computed)
    pending = [one for leaf, one in zip(leaves(outputs), masks) if isinstance(leaf, Tensor)]

    def attach(tensor: Tensor) -> Tensor:
        if not pending:
            return tensor
        own = pending.pop(0)
        if _mask_on(tensor) is None and (own is not None or is_flowing):
            # What outlives the call must not take this call's mask into the next.
            if isinstance(tensor, nn.Parameter) or any(tensor is one for one in leaves(inputs)):
                tensor = tensor.view_as(tensor)
            setattr(tensor, _MASK, own)
        return tensor

    return replaced(attach, outputs)
