"""Why a recording stops, and the limits past which it is given up."""

from __future__ import annotations

import enum
from dataclasses import dataclass


@dataclass
class Limits:
    segments_per_site: int = 32
    # At this many, the function warns that it keeps recording.
    segments_without_warning: int = 16
    sites_per_function: int = 4000
    # Past either of these a segment is cut at the next back edge of a loop.
    calls_per_segment: int = 3000
    instructions_per_segment: int = 1_500_000
    # The trips of a loop over many tensors differ, so they could not share a segment.
    further_calls_per_input: int = 8
    instructions_without_tensors: int = 300_000
    cuts_without_tensors: int = 20_000
    # A loop that goes on past this many input tensors would take too long to record.
    inputs_per_segment: int = 10_000
    # Deeper calls run natively.
    inlined_frames: int = 200
    # A branch on changing numbers that is passed more often is taken for a loop's test, and cut.
    unrolled_tests: int = 8
    # A longer list or dict is not taken apart: what needs its items runs natively.
    container_items: int = 20_000
    # Nor is a container of more items than this, only to be compared or sorted, or a dict copied.
    copied_entries: int = 1000
    # A length or an index that has had so many values is restless: what needs it runs natively.
    restless_values: int = 3
    # How many keys a changing key is compared with, before the lookup runs natively.
    compared_keys: int = 16
    # A tensor with more elements is not copied so that a write to it can be undone.
    undone_elements: int = 16_384
    # After this many failed checks at a site, NumPy itself looks for floating-point errors there.
    failed_checks: int = 6
    # After this many, a call whose sizes come from data is a cut, so that guards see those sizes.
    failed_size_checks: int = 2
    # An autograd node ends at this many bytes of parameters, so that their gradients come early.
    node_parameter_bytes: int = 4 << 20
    # Fewer operations than this, on tensors with fewer elements than that, do not repay a node.
    node_operations: int = 4
    node_elements: int = 16_384
    # Layouts of the gradient that one node's backward is compiled for. Others run unfused.
    backward_layouts: int = 8


LIMITS = Limits()


class Cut(enum.Enum):
    """Why a segment ends in mid-function."""

    DATA = "Python needs a value that was computed from tensor data"
    LOOP = "the number of trips of this loop changes"
    LENGTH = "the segment has grown long"
    CHECK = "a step that can fail follows a write that cannot be undone"
    FINALIZER = "the program lets go of an object that has a finalizer"
    GRADIENTS = "what follows is the same whether or not there were gradients to clear"
    OVERLAP = "a tensor shares memory with one that was just written"


class Fallback(enum.Enum):
    """Why code runs as plain Python."""

    SEGMENTS = "too many different recordings at one place"
    SITES = "too many different places to resume from"
    NO_TENSORS = "a long stretch of Python with no tensor operation"
    INPUTS = "a loop over too many tensors"
    DEPTH = "calls nested too deeply to inline"
    INTERNALS = "the function looks at frames or reference counts"
    DEBUGGER = "the function has a breakpoint"
    RUNNING_GENERATOR = "a running generator became visible to native code"
    FAULT = "a fault in emberjit"


class CutBefore(Exception):
    """End the segment before the current instruction, which has changed nothing yet."""

    def __init__(self, reason: Cut) -> None:
        self.reason = reason


class Unmodelled(Exception):
    """Make the current call natively, at a cut. Nothing has been changed yet."""


class GiveUp(Exception):
    """Finish the frames in flight as plain Python."""

    def __init__(self, reason: Fallback) -> None:
        self.reason = reason
