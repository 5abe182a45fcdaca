"""What the compiler asks of a back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from emberjit.compiler.tuning import Tuning
from emberjit.ir.loops import AnyKernel, Launch
from emberjit.ir.nodes import Location, Step
from emberjit.ir.products import ProductShape
from emberjit.ir.sizes import Size
from emberjit.ir.tensors import Call, Modes, Tensor


class Backend(Protocol):
    @property
    def tuning(self) -> Tuning:
        """How to split and fuse loops for the device."""

    def accepts(self, tensor: Tensor) -> bool:
        """Whether kernels can read and write this tensor."""

    def is_slow(self, operation: str, dtype: torch.dtype) -> bool:
        """Whether torch does this operation of `terms.Map` far more quickly than a kernel would."""

    def multiplies(self, shape: ProductShape, dtype: torch.dtype) -> bool:
        """Whether its product kernel is the better choice than torch's library."""

    def prepare(self, kernels: Sequence[AnyKernel]) -> None:
        """Compile together those kernels of a plan that are new."""

    def allocate(self, tensor: Tensor, modes: Modes) -> Call:
        """A call that defines the tensor, with its elements unset."""

    def lease(self, size: Size) -> Step:
        """A step that gives an arena of that many bytes, which no other call is using."""

    def release(self, arena: Step) -> Step:
        """A step that hands the arena back. A call that fails before it just drops the arena."""

    def launch(self, launches: Sequence[Launch], location: Location | None) -> Step:
        """A step that runs kernels in order: a guard, stopping at a failure, if any can fail."""
