"""A region as one node of torch's autograd graph, and what that keeps between its two halves.

The node holds what it saves by itself. One of eager's nodes checks and frees its own tensors only,
so a backward towards some of the inputs leaves the others' in place, and so does ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from emberjit.compiler.autograd.regions import Region, partition
from emberjit.compiler.autograd.residuals import Residuals
from emberjit.ir import torch_private
from emberjit.ir.nodes import Node, Step
from emberjit.ir.segments import Exit, ExitKind, Segment
from emberjit.ir.tensors import Call
from emberjit.runtime import rendering
from emberjit.runtime.autograd.routes import Route
from emberjit.runtime.workshops import Workshop


def with_nodes(segment: Segment, workshop: Workshop) -> Segment:
    """The segment with one call in the place of each region."""
    parts = partition(segment.graph, rendering.outputs_of(segment), gated=segment.has_peers)
    graph = [FusedNode(one, workshop).call if type(one) is Region else one for one in parts]
    return replace(segment, graph=graph)  # type: ignore[arg-type]


class FusedNode:
    def __init__(self, region: Region, workshop: Workshop) -> None:
        self.residuals = residuals = Residuals(region)
        self.workshop = workshop
        self.calls = [stage.call for stage in region.stages]
        self.routes: dict[tuple[bool, ...] | None, Route] = {}
        # Once a gradient has been differentiated again, plain autograd is the quicker way.
        self.is_plain = False

        inner = [tensor for tensor in residuals.saved if tensor is not residuals.output]
        early = residuals.leading_to([tensor for tensor in inner if tensor in residuals.makers])
        feeding = {tensor for stage in early for tensor in stage.targets}.difference(inner)
        self.anchored = [n for n, edge in enumerate(residuals.edges) if edge in feeding]

        last = self.calls[-1]
        modes = last.modes._replace(grad=False)
        graph: list[Step | Call] = [
            replace(stage.call, modes=modes, lowering=stage.lowering, tracked=None)
            for stage in residuals.stages
        ]
        steps = workshop.plan(graph, {residuals.output, *residuals.saved})
        value = residuals.output, inner, tuple(residuals.scalars)
        known = {*residuals.inputs, *(tensor.origin for tensor in residuals.inputs)}
        roots = {tensor.memory.root.origin: tensor.memory.root for tensor in residuals.inputs}
        extra = [
            roots.get(node, node)
            for node in rendering.inputs_of([*graph, *steps], value)
            if node not in known
        ]
        others = (*(t for t in residuals.inputs if t not in residuals.edges), *extra)
        self.parameters: list[Node] = [*residuals.edges, *others]
        body = Segment([], graph, [], Exit(ExitKind.RETURN, value), modes, writes=True)
        self.forward = rendering.render_body(body, steps, self.parameters)
        edges = tuple(residuals.edges)
        self.call = replace(
            last,
            function=self.run,
            args=(edges, others, tuple(region.gates.get(edge, edge) for edge in edges)),
            keywords={},
            results=(residuals.output,),
            unpacks=False,
            fallible=any(call.fallible for call in self.calls),
            tracked=None,
        )

    @functools.cached_property
    def _plainly(self) -> Callable[..., Any]:
        exit = Exit(ExitKind.RETURN, self.residuals.output)
        body = Segment([], list(self.calls), [], exit, self.calls[-1].modes, writes=True)
        return rendering.render_body(body, self.calls, self.parameters)

    def run(
        self, edges: Sequence[torch.Tensor], others: Sequence[Any], gates: Sequence[torch.Tensor]
    ) -> Any:
        """The hooks of leaves must run in eager's order, between the steps of the backward."""
        if self.is_plain or torch_private.has_hooked_leaf(edges):
            return _checked(self._plainly(*gates, *others))
        anchors = [torch_private.anchor(edges[number]) for number in self.anchored]
        return _apply((self, edges, others, anchors), *gates)

    def route(self, context: Any) -> Route:
        wanted = torch_private.wanted_edges(context)
        route = self.routes.get(wanted)
        if route is None:
            route = self.routes[wanted] = Route(self.residuals, wanted, self.workshop)
        return route


def _checked(value: Any) -> Any:
    if value is rendering.FAILED:
        raise ValueError("a check has failed")  # the segment around it starts again
    return value


class Fused(torch.autograd.Function):
    """A context's `spent` has the stages whose saved tensors a backward has let go of."""

    @staticmethod
    def forward(context: Any, given: tuple[FusedNode, Any, Any, Any], *gates: torch.Tensor) -> Any:
        node, edges, others, anchors = given
        output, saved, scalars = _checked(node.forward(*edges, *others))
        versions = torch_private.versions_of(saved[: node.residuals.shared])
        for number in node.residuals.viewed:
            anchors.append(saved[number])
            saved[number] = saved[number].detach()
        context.state = node, saved, versions, scalars, anchors
        context.spent = frozenset()
        context.set_materialize_grads(False)
        # torch forbids writing to a view that a custom function has made.
        output = output.detach() if torch_private.is_view(output) else output
        if node.residuals.saves_output:
            context.save_for_backward(output)
        return output

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor | None) -> Any:
        with torch_private.DisableOverrides():
            return _backward(context, grads[0])


_apply: Any = super(torch.autograd.Function, Fused).apply


def _backward(context: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    node, saved, versions, scalars, anchors = context.state
    residuals, route = node.residuals, node.route(context)
    output = ()
    if residuals.saves_output or not context.spent.isdisjoint(route.releasing):
        output = context.saved_tensors  # torch raises if a backward has been here before
    for number in route.shared:
        if torch_private.version_of(saved[number]) != versions[number]:
            _raise_as_modified(saved[number], versions[number])
    if not torch_private.keeps_graph():
        context.spent = spent = context.spent | route.releasing
        if len(spent) == residuals.releasing:
            context.state = (
                node,
                [None] * len(saved),
                versions,
                scalars,
                anchors[: len(node.anchored)],
            )
    if grad is None:
        return (None,) * (1 + len(residuals.edges))
    if torch.is_grad_enabled():
        node.is_plain = True
        anchored = {residuals.edges[number]: one for number, one in zip(node.anchored, anchors)}
        saved = list(saved)
        for number, original in zip(residuals.viewed, anchors[len(node.anchored) :]):
            saved[number] = torch_private.with_place_of(original, saved[number])
        return None, *route.differentiably((grad, *saved, *output, *scalars), anchored)
    return None, *route.run((grad, *saved, *output, *scalars))


def _raise_as_modified(tensor: torch.Tensor, version: int) -> None:
    """Have torch word the error, by saving the tensor as of that version."""
    present = torch_private.version_of(tensor)
    torch_private.set_versions((tensor,), (version,))
    with torch.enable_grad():
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        witness = _Witness.apply(leaf, tensor)  # type: ignore[no-untyped-call]
    torch_private.set_versions((tensor,), (present,))
    raise AssertionError(witness.grad_fn.saved_tensors)


class _Witness(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(tensor)
        return leaf.clone()
