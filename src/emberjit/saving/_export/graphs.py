"""A segment's tensor calls, and the native call at its end, as steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from emberjit import ops
from emberjit.ir.nodes import Node, Step, nodes_in
from emberjit.ir.segments import InlinedFunction, Segment
from emberjit.ir.tensors import Call, Modes, Tensor
from emberjit.recorder.tensors import contexts
from emberjit.saving._export.evaluation import Evaluation
from emberjit.saving._export.natives import NativeCall, operation_of, reshapes
from emberjit.saving._export.refusals import Refusal, stored_line, unstorable
from emberjit.saving._export.reliance import Needs
from emberjit.saving._export.steps import Steps
from emberjit.saving._export.values import Runtime
from emberjit.saving._programs import data


class Context(NamedTuple):
    """The modes at a site, and how many of the program's own grad blocks are open there."""

    modes: Modes
    scopes: int

    def stored(self) -> data.Modes:
        autocast = tuple((device, dtype) for device, on, dtype in self.modes.autocast if on)
        return data.Modes(self.modes.grad if self.scopes > 0 else None, autocast)


def write_graph(at: Evaluation, steps: Steps, segment: Segment, scopes: int) -> None:
    # Results of custom functions that nothing has used yet. Their first use marks them.
    unmarked: dict[Node, InlinedFunction] = {
        node: function for function in segment.reliance.functions for node in function.outputs
    }
    for step in in_program_order(segment):
        at.code.line = stored_line(step.location)
        try:
            if isinstance(step, Call):
                context = Context(step.modes, scopes + step.grad_scopes)
                if context.stored().grad is not False:
                    _mark(at, unmarked, list(nodes_in((*step.args, *step.keywords.values()))))
                _write_call(at, steps.needs, step, context)
            elif not _write_seeding(at, step) and (step.late or not step.required):
                steps.perform(step)
        except Refusal as refusal:
            raise refusal.at(step.location) from None
    if scopes + segment.reliance.grad_scopes <= 0:
        _mark(at, unmarked, list(unmarked))


def in_program_order(segment: Segment) -> list[Step | Call]:
    """So it is right for arguments that share memory too."""
    places = {step: place for place, step in enumerate(segment.reliance.graph)}
    return sorted(segment.graph, key=lambda step: places.get(step, len(places)))


def _mark(at: Evaluation, unmarked: dict[Node, InlinedFunction], nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node in unmarked and node in at.values:
            function = unmarked.pop(node)
            inputs = [one for one in function.inputs if one in at.values or one.origin in at.values]
            at.values[node] = _without_gradient(at, function.name, at.value(node), at.value(inputs))


def _without_gradient(at: Evaluation, name: str, result: Any, inputs: Sequence[Any]) -> Runtime:
    tensors = [one for one in inputs if type(one) is Runtime or isinstance(one, torch.Tensor)]
    operands = at.lifter.operand([name, result, *tensors])
    return at.code.call("no_gradient", operands, kind=getattr(result, "kind", None))


def _write_seeding(at: Evaluation, step: Step) -> bool:
    """A stored generator is made with its seed."""
    if step.function is torch.Generator:
        device = torch.device(*step.args or ["cpu"])
        seed, made = torch.Generator(device).initial_seed(), step
    elif step.function is torch.Generator.manual_seed:
        seed, made = at.value(step.args[1]), step.args[0]
        device = torch.device(*made.args or ["cpu"])
    else:
        return False
    at.values[made] = at.code.call("seeded_generator", (seed, device), kind="generator")
    return True


def _write_call(at: Evaluation, needs: Needs, call: Call, context: Context) -> None:
    args = at.value(call.args, settled=True)
    keywords = {name: at.value(one, settled=True) for name, one in call.keywords.items()}
    is_final = call.random or any(node.memory.root.origin is not None for node in call.writes)
    result = _write(at, NativeCall(call.function, args, keywords), context, is_final)
    for index, node in enumerate(call.results):
        if node is not None and node not in call.writes:
            kind = "array" if node.array else "tensor"
            made = at.code.pure("getitem", result, index) if call.unpacks else result
            made.kind, made.extents = kind, needs.extents(node)
            if _is_new(at, node) or operation_of(call.function) == "Tensor.contiguous":
                at.values[node] = made


def _is_new(at: Evaluation, node: Tensor) -> bool:
    return node.origin is None and node not in at.values


def _write(at: Evaluation, call: NativeCall, context: Context, is_final: bool) -> Runtime:
    name, lift = operation_of(call.function), at.lifter.operand
    if name is None:
        raise Refusal(unstorable(call.function))
    if reshapes(call):
        target = call.args[0]
        if type(target) is not Runtime:
            raise Refusal(f"changes the shape of its state in place, by `{name}`")
        at.heap.learn(target, extents=())
    keywords = {key: lift(value) for key, value in call.keywords.items()}
    return at.code.call(name, lift(call.args), keywords, modes=context.stored(), final=is_final)


def write_native(at: Evaluation, call: NativeCall, context: Context) -> Runtime:
    """A call at a cut. It follows all of its segment's conditions."""
    if call.function is contexts.attach:
        cls, _, inputs, outputs = call.args
        return _without_gradient(at, cls.__name__, outputs, inputs)
    if not ops.is_operation(call.function):
        call = call._replace(args=at.lifter.release(call.args))
    result = _write(at, call, context, is_final=True)
    result.data = True
    return result
