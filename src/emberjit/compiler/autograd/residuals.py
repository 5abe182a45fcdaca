"""What a region saves for its backward, and what that computes again instead.

A tensor that others can see, an input or the output, is saved only where eager saves it too: the
program is free to change any other before the backward.
"""

from __future__ import annotations

from emberjit.compiler.autograd.regions import Region
from emberjit.ir.nodes import Node, Operand, nodes_in
from emberjit.ir.sizes import Expression
from emberjit.ir.tensors import Tensor
from emberjit.ops.gradients import Stage, copy_of
from emberjit.ops.gradients.tape import each

_LONGEST_RECOMPUTATION = 12


class Residuals:
    """A region's `stages` with all that its node needs to know of them.

    `edges` are the inputs that get a gradient. `saved` has inputs first, `shared` of them; the
    output, if it is needed, comes last. `scalars` are the numbers and sizes that vary; the
    integers among them have `lower_bounds`. `releasing` counts the stages that save something.
    Eager saves views of the inputs numbered in `viewed`, and so misses a new `.data` of theirs.
    """

    def __init__(self, region: Region) -> None:
        self.output = region.output
        self.stages: list[Stage] = []
        self.makers: dict[Tensor, Stage] = {}
        for stage in region.stages:
            self._add(stage)
        used = dict.fromkeys(tensor for stage in self.stages for tensor in stage.tensors)
        self.inputs = [tensor for tensor in used if tensor not in self.makers]
        targets = {tensor for stage in self.stages for tensor in stage.targets}
        self.edges = [tensor for tensor in self.inputs if tensor in targets]

        # The saved tensors from which each value follows, and in how many steps.
        self._sources: dict[Tensor, tuple[frozenset[Tensor], int]] = {}
        saved = self._choose_saved()
        self.shared = sum(tensor not in self.makers for tensor in saved)
        self.saved = saved
        self.saves_output = self.output in saved

        viewed = {self._base(t) for s in self.stages for t in s.needs if t in self.makers}
        viewed.update(t for s in self.stages for t in s.needed_among(s.derivative.views))
        self.viewed = [number for number in range(self.shared) if saved[number] in viewed]
        self.releasing = sum(stage.saves for stage in self.stages)

        operands: list[Operand] = [(t.sizes, t.strides) for t in (*used, *self.makers)]
        operands += [(stage.args, *stage.keywords.values()) for stage in self.stages]
        self.scalars = [n for n in dict.fromkeys(nodes_in(operands)) if type(n) is not Tensor]
        self.lower_bounds: dict[Node, int | None] = {}
        each(operands, self._note_bounds)

    def _note_bounds(self, operand: Operand) -> None:
        if type(operand) is Expression:
            self.lower_bounds.update((symbol.node, symbol.low) for symbol in operand.symbols())

    def _add(self, stage: Stage) -> None:
        """Where eager may save a copy of an input, the program may then change the input."""
        for tensor in stage.needed_among(stage.derivative.copies):
            if self._base(tensor) not in self.makers:
                copy = copy_of(stage.call, tensor)
                self._append(copy)
                stage = stage.replacing(tensor, copy.results[0])
        self._append(stage)

    def _append(self, stage: Stage) -> None:
        self.stages.append(stage)
        self.makers.update(dict.fromkeys(stage.results, stage))

    def _base(self, tensor: Tensor) -> Tensor:
        """The input or the result that a tensor is a view of."""
        while tensor in self.makers and self.makers[tensor].is_view:
            tensor = self.makers[tensor].named["x"]
        return tensor

    def _choose_saved(self) -> list[Tensor]:
        needed: set[Tensor] = set()
        in_memory = {self.output}
        for stage in self.stages:
            bases = {self._base(tensor) for tensor in stage.needs}
            needed |= bases
            if stage.derivative.is_product:
                in_memory |= bases
        saved = [tensor for tensor in self.inputs if tensor in needed]
        self._sources.update((tensor, (frozenset([tensor]), 0)) for tensor in saved)
        for tensor, stage in self.makers.items():
            found = None if tensor in in_memory else self._recomputation(stage)
            if found is None and tensor in needed:
                saved.append(tensor)
                found = frozenset([tensor]), 0
            if found is not None:
                self._sources[tensor] = found
        return sorted(saved, key=lambda tensor: tensor is self.output)

    def _recomputation(self, stage: Stage) -> tuple[frozenset[Tensor], int] | None:
        """Only from what is saved anyway, and by calls that fuse into the rules that need it."""
        if stage.is_view:
            return self._sources.get(stage.named["x"])
        if not (stage.is_elementwise and stage.lowering) or stage.call.fallible:
            return None
        if not all(tensor in self._sources for tensor in stage.tensors):
            return None
        sources = [self._sources[tensor] for tensor in stage.tensors]
        steps = 1 + sum(length for _, length in sources)
        if steps > _LONGEST_RECOMPUTATION:
            return None
        return frozenset().union(*(saved for saved, _ in sources)), steps

    def read_by(self, stage: Stage) -> set[Tensor]:
        """The saved tensors that a stage's rules rest on."""
        return {saved for tensor in stage.needs for saved in self._sources[tensor][0]}

    def leading_to(self, tensors: list[Tensor]) -> list[Stage]:
        """The stages that these tensors are computed by."""
        wanted, stages = set(tensors), []
        for stage in reversed(self.stages):
            if not wanted.isdisjoint(stage.results):
                stages.append(stage)
                wanted.update(stage.tensors)
        return stages[::-1]

    def following(self, edges: list[Tensor]) -> list[Stage]:
        """The stages through which these inputs get their gradients."""
        reached, stages = set(edges), []
        for stage in self.stages:
            if not reached.isdisjoint(stage.targets):
                stages.append(stage)
                reached.update(stage.results)
        return stages
