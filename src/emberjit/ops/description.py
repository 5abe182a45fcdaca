"""From a call that has just run to what holds for it on every run.

There are three ways to know a result's metadata. A declared rule computes it. Without one, it is
the recorded metadata, provided that nothing it can depend on varies. Otherwise it is observed
after each call. Whichever is used, the real result has the last word.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MethodDescriptorType
from typing import Any

import torch

from emberjit.ir import devices
from emberjit.ir.assumptions import Assumptions, Condition
from emberjit.ir.nodes import Step
from emberjit.ir.sizes import Size, hint
from emberjit.ir.tensors import Call, Tensor, Tracked
from emberjit.ir.terms import Lowering, Term
from emberjit.ir.torch_private import cuda_library_settings, share_storage
from emberjit.ops import layouts
from emberjit.ops.declarations import OPERATIONS, Formula, New, Store, Use, View, require
from emberjit.ops.effects import is_strided
from emberjit.ops.natives import CONVERSIONS, Native, Reading, native_of, reading
from emberjit.ops.observed import Observer, distance_between, has_layout
from emberjit.ops.operands import Operands
from emberjit.ops.pointwise import undeclared_pointwise
from emberjit.ops.queueing import LAID_OUT_BY_LIBRARIES, only_enqueues
from emberjit.ops.values import LOWERED_DTYPES, Unsupported

_ONLY_VIEWS = Lowering(())


def describe(
    call: Call,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    result: Any,
    assumptions: Assumptions,
) -> list[Step] | None:
    """Fill in a call's results, whether it can fail, and its lowering.

    `args`, `keywords` and `result` are the real ones. Returns the steps to run right after the
    call, or None if a segment cannot hold it after all.
    """
    native = native_of(call.function)
    call.unpacks = isinstance(result, tuple | list)
    reals = list(result) if call.unpacks else [] if result is None else [result]
    if native is None or not all(map(_is_representable, reals)):
        return None
    start = len(assumptions.conditions)
    operands = Operands(call, args, keywords, assumptions)
    steps = None
    if all(_is_unchanged(node, operands.tensors[node]) for node in call.writes):
        singles = any(real.numel() == 1 for real in operands.tensors.values())
        description = _Description(call, native, operands, reals, assumptions)
        reads = reading(native, args, keywords, singles)
        steps = description.complete(reads)
        if steps is not None and any(one.is_cuda for one in description.involved()):
            call.enqueues = reads is Reading.NOTHING and only_enqueues(native, call, args, keywords)
            description.complete_on_gpu()
    if steps is None:
        del assumptions.conditions[start:]
    return steps


def _is_representable(real: object) -> bool:
    return real is None or (isinstance(real, torch.Tensor) and is_strided(real))


def _is_unchanged(node: Tensor, real: torch.Tensor) -> bool:
    return node.requires_grad == real.requires_grad and _matches(node.sizes, node.strides, real)


def _matches(sizes: Sequence[Size], strides: Sequence[Size], real: torch.Tensor) -> bool:
    shape = real.shape
    if tuple(map(hint, sizes)) != shape:
        return False
    rows = zip(shape, strides, real.stride())
    return 0 in shape or all(size == 1 or hint(ours) == theirs for size, ours, theirs in rows)


class _Description:
    def __init__(
        self,
        call: Call,
        native: Native,
        operands: Operands,
        reals: list[torch.Tensor | None],
        assume: Assumptions,
    ) -> None:
        self.call = call
        self.native = native
        self.operands = operands
        self.tensors = operands.tensors
        self.reals = reals
        self.assume = assume
        self.varies = operands.symbolic or bool(operands.numbers)
        self.observer = Observer(call.location)

    def complete(self, reads: Reading) -> list[Step] | None:
        call, conditions = self.call, self.assume.conditions
        if self.native.seeded and not call.random:
            for number in self.operands.numbers:
                if number.hint == 0:  # this may be the dropout rate that keeps it from drawing
                    self.assume.fix(number)
        settled = reads is not Reading.METADATA and not self.varies
        if settled and reads is Reading.NOTHING and self._is_plain_view():
            self._take_results(observe=False)
            call.fallible = False
            self._offer(lambda: _ONLY_VIEWS)
            return []
        start = len(conditions)
        try:
            self._follow_rule(reads)
        except Unsupported:
            del conditions[start:]
            self.observer.steps.clear()
            call.fallible, call.lowering, call.tracked = True, None, None
            if not self._take_results(observe=not settled):
                return None
        return self.observer.steps

    def involved(self) -> list[torch.Tensor]:
        return [*self.tensors.values(), *(real for real in self.reals if real is not None)]

    def complete_on_gpu(self) -> None:
        """What else a result depends on there, and which failures are no longer the host's."""
        call, conditions = self.call, self.assume.conditions
        made = [one for one in call.results if one is not None and one not in self.tensors]
        names_device = self.native.name in ("to", "cuda", "type") or "device" in call.keywords
        if made and names_device and torch.cuda.device_count() > 1:
            conditions.append(Condition(devices.is_current_gpu, (torch.cuda.current_device(),)))
        if self.native.family in LAID_OUT_BY_LIBRARIES:
            conditions.append(Condition(devices.has_cuda_settings, (cuda_library_settings(),)))
            if self.varies and not self.observer.steps:
                for result in made:
                    self.observer.check(has_layout, result, (), result.sizes, result.strides)
        is_settled = not self.varies or call.lowering is not None
        if call.enqueues and is_settled and not (call.writes and self._tracks_gradient()):
            call.fallible = False

    def _is_plain_view(self) -> bool:
        """Whether the call only makes views of its one tensor, which then needs no rule."""
        if len(self.tensors) != 1 or not self.reals or self.call.writes or self.call.random:
            return False
        (source,) = self.tensors.values()
        return all(
            real is not None and real.dtype is source.dtype and share_storage(real, source)
            for real in self.reals
        )

    def _take_results(self, observe: bool) -> bool:
        """Make the results from the real ones; false if their aliasing cannot be relied on."""
        if observe and self.operands.keywords.get("out") is not None:
            return False  # on another call it may be resized
        known = dict(self.tensors)
        results: list[Tensor | None] = []
        for real in self.reals:
            if real is None:
                results.append(None)
                continue
            node = next((node for node, other in known.items() if other is real), None)
            if node is None:
                node = self._take_result(real, known, observe)
            elif observe and node not in self.call.writes:
                return False  # on another call it may return a copy
            if node is None:
                return False
            known[node] = real
            results.append(node)
        self.call.results = tuple(results)
        return True

    def _take_result(
        self, real: torch.Tensor, known: dict[Tensor, torch.Tensor], observe: bool
    ) -> Tensor | None:
        sources = [node for node, other in known.items() if share_storage(real, other)]
        if not sources:
            node = _node(real, tuple(real.shape), real.stride())
            if observe:
                self.observer.observe(node, real, None, list(known), None)
            return node
        source = sources[0]
        if any(other.memory is not source.memory for other in sources):
            return None  # two inputs overlap on this call, and it may view either
        width, source_width = real.element_size(), source.dtype.itemsize
        distance = real.storage_offset() * width - known[source].storage_offset() * source_width
        offset = (source.offset * source_width + distance) // width
        node = _node(real, tuple(real.shape), real.stride(), source, offset)
        if observe:
            if width != source_width:
                return None
            self.observer.observe(node, real, source, (), None)
            self.observer.observe_offset(node, source, distance // width)
        return node

    def _follow_rule(self, reads: Reading) -> None:
        call, operands = self.call, self.operands
        operation = OPERATIONS.get(self.native.family)
        if operation is None and self.native.pointwise and self.varies:
            operation = undeclared_pointwise
        if operation is None or not operands.regular or reads is Reading.NUMBERS:
            raise Unsupported
        require(reads is Reading.NOTHING or self.native.name in _READ_THEIR_DATA)
        first = self.reals[0] if self.reals else None
        copies = first is not None and not any(
            share_storage(first, real) for real in self.tensors.values()
        )
        use = Use(self.assume, first, copies, type(call.function) is MethodDescriptorType)
        answer = operation.apply(use, operands.args, operands.keywords)

        assigned: list[tuple[Tensor, Formula | None]] = []
        if type(answer) is Store:
            assigned.append((answer.target.tensor(), answer.formula))
        else:
            outcomes = answer if type(answer) is list else [answer]
            require(len(outcomes) == len(self.reals))
            results = []
            for outcome, real in zip(outcomes, self.reals):
                if real is None:
                    raise Unsupported
                if type(outcome) is View:
                    results.append(self._view(outcome, real))
                else:
                    results.append(self._new(use, outcome, real))
                    assigned.append(_assignment(self.assume, results[-1], outcome))
            call.results = tuple(results)
        if self.varies and assigned:
            for tensor in self.tensors:
                layouts.pin_layout(self.assume, tensor)

        targets = [target for target, _ in assigned]
        if call.writes and not (operation.elementwise and self._writes_cleanly(targets)):
            call.fallible = True
            return
        call.fallible = use.fallible or (bool(call.writes) and self._tracks_gradient())
        self._offer(lambda: self._lower(assigned))

    def _offer(self, lower: Callable[[], Lowering | None]) -> None:
        """Give the call to the compiler, if that can take it: as it is, or with its gradient."""
        call, operands = self.call, self.operands
        if not (self.assume.for_kernels and self._suits_kernels()):
            return
        if self._is_untracked():
            call.lowering = None if call.random else lower()
        elif self._tracks_gradient() and self.native.family in OPERATIONS:
            operation, lowering = OPERATIONS[self.native.family], None if call.random else lower()
            call.tracked = Tracked(operation, operands.args, operands.keywords, lowering)

    def _view(self, view: View, real: torch.Tensor) -> Tensor:
        source = view.source
        base = self.tensors[source]
        require(real.dtype is base.dtype and _matches(view.sizes, view.strides, real))
        if real is base:
            return source
        require(share_storage(real, base))
        distance = distance_between(real, base)
        if not self.varies:
            return _node(real, view.sizes, real.stride(), source, source.offset + distance)
        require(hint(view.shift) == distance or real.numel() == 0)
        sizes = tuple(map(self.assume.extent, view.sizes))
        strides = layouts.with_idle_strides(sizes, view.strides, real.stride())
        return _node(real, sizes, strides, source, source.offset + view.shift)

    def _new(self, use: Use, new: New, real: torch.Tensor) -> Tensor:
        require(len(new.sizes) == real.dim())
        for node in self.call.writes:
            if self.tensors[node] is real:
                for size, own in zip(new.sizes, node.sizes):
                    if size is None:
                        raise Unsupported
                    use.same(size, own)
                return node
        require(not any(share_storage(real, other) for other in self.tensors.values()))
        known = [None if size is None else use.size(size) for size in new.sizes]
        require(all(size is None or hint(size) == n for size, n in zip(known, real.shape)))
        sizes = tuple([size for size in known if size is not None])
        node = _node(real, tuple(real.shape), real.stride())
        if len(sizes) < len(known):
            use.fallible = True
            self.observer.observe(node, real, None, (), known)
        elif self.varies:
            strides = layouts.dense_strides(sizes, real.stride())
            if strides is None:
                raise Unsupported
            node.sizes, node.strides = sizes, strides
        return node

    def _writes_cleanly(self, targets: Sequence[Tensor]) -> bool:
        """Whether eager neither refuses the writes, nor reads what it has already written."""
        for target in targets:
            if 0 in target.sizes:
                continue
            if layouts.overlaps_itself(self.assume, target):
                return False
            # Assigning to a part of a tensor does not read the rest of it.
            is_store = (
                self.native.name == "setitem" and self.operands.args[2] is not self.call.writes[0]
            )
            for tensor in self.tensors:
                if tensor.memory is not target.memory or (is_store and tensor in self.call.writes):
                    continue
                if tensor.dtype is not target.dtype or not (
                    layouts.coincide(tensor, target)
                    or layouts.are_apart(self.assume, tensor, target)
                ):
                    return False
        return True

    def _tracks_gradient(self) -> bool:
        involved = [result for result in self.call.results if result is not None]
        return self.call.modes.grad and any(t.requires_grad for t in (*involved, *self.call.writes))

    def _suits_kernels(self) -> bool:
        call = self.call
        results = [result for result in call.results if result is not None]
        if self.operands.keywords.get("pin_memory"):
            return False
        if not all(t.plain and t.dtype in LOWERED_DTYPES for t in (*self.tensors, *results)):
            return False
        tensors = (*self.tensors, *results)
        if any(tensor.device.type == "cuda" for tensor in tensors):
            return self._suits_gpu(results)
        autocasting = any(row[:2] == ("cpu", True) for row in call.modes.autocast)
        return not ("cpu" in self.native.autocasts and autocasting)

    def _suits_gpu(self, results: list[Tensor]) -> bool:
        """All is on one GPU, except that arithmetic takes a CPU tensor of rank 0 as a number."""
        call, native = self.call, self.native
        numbers = [t for t in self.tensors if t.device.type == "cpu" and not t.sizes]
        others = [tensor for tensor in self.tensors if tensor not in numbers]
        if len({tensor.device for tensor in (*others, *results, *call.writes)}) > 1:
            return False
        if numbers and not (native.pointwise and others):
            return False
        if call.modes.grad and any(number.requires_grad for number in numbers):
            return False
        if not any(row[:2] == ("cuda", True) for row in call.modes.autocast):
            return True
        # Where all floats have one type, autocast has cast nothing, here or in an inner call.
        floats = {t.dtype for t in (*self.tensors, *results) if t.dtype.is_floating_point}
        is_direct = native.pointwise or native.family in (*CONVERSIONS, *_COPYING)
        return len(floats) < 2 or (is_direct and "cuda" not in native.autocasts)

    def _is_untracked(self) -> bool:
        """Whether a kernel would leave autograd's state as the call does."""
        call = self.call
        results = [result for result in call.results if result is not None]
        if not call.writes and all(result in self.tensors for result in results):
            return True
        if self._tracks_gradient():
            return False
        # A kernel's result requires no gradient, and a view inherits that flag from its root.
        return all(
            result in self.tensors
            or result.requires_grad
            == (result.memory.root is not result and result.memory.root.requires_grad)
            for result in results
        )

    def _lower(self, assigned: Sequence[tuple[Tensor, Formula | None]]) -> Lowering | None:
        assignments: list[tuple[Tensor, Term]] = []
        start = len(self.assume.conditions)
        try:
            for target, formula in assigned:
                if formula is None or 0 in target.sizes:
                    raise Unsupported
                value = formula()
                if self.call.writes:
                    value = value.to(target.dtype)
                require(value.dtype is target.dtype)
                assignments.append((target, value.expand(target.sizes).term))
        except Unsupported:
            del self.assume.conditions[start:]
            return None
        return Lowering(tuple(assignments))


_COPYING = ("to", "type_as", "copy", "setitem")
# The operations whose rules know which of their sizes the data decide.
_READ_THEIR_DATA = ("getitem", "setitem", "nonzero", "argwhere", "masked_select")


def _assignment(assume: Assumptions, result: Tensor, new: New) -> tuple[Tensor, Formula | None]:
    if new.filled_as is None:
        return result, new.formula
    dense = View(result, result.sizes, layouts.contiguous_strides(result.sizes))
    strides: tuple[Size, ...] | None = layouts.contiguous_strides(new.filled_as)
    if not layouts.coincide(result, dense.tensor()):
        strides = layouts.reshaped_strides(assume, result, new.filled_as)
    if strides is None:
        return result, None
    return View(result, new.filled_as, strides).tensor(), new.formula


def _node(
    real: torch.Tensor,
    sizes: tuple[Size, ...],
    strides: tuple[Size, ...],
    source: Tensor | None = None,
    offset: Size = 0,
) -> Tensor:
    # A view with another dtype is not plain: kernels know a memory by its root's elements.
    plain = devices.is_plain(real)
    return Tensor(
        real.dtype,
        real.device,
        sizes,
        strides,
        memory=None if source is None else source.memory,
        offset=offset,
        requires_grad=real.requires_grad,
        plain=plain and (source is None or source.memory.root.dtype is real.dtype),
    )
