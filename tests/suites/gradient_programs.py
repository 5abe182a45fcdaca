"""Generated tensor programs that track gradients, and generated uses of their autograd graphs.

After each call a script backpropagates from some results to some tensors, keeps or frees the graph,
differentiates again, adds hooks, or changes a tensor in place. Gradients, what the hooks saw and
errors must all be eager's. Every run of calls that can be an autograd node is one.

    PYTHONPATH=tests python -m suites.gradient_programs [--count 2000] [--seed 0]
"""

import argparse
import sys
import warnings

import hypothesis
import torch
from hypothesis import strategies as st
from suites import tensor_programs as base
from suites.gradient_checks import assert_close, fused_nodes, small_nodes, weights_for
from suites.tensor_comparison import Tally, duplicate

import emberjit

F = "torch.nn.functional"
SMOOTH = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * {b}", "{a} * s", "s - {a}", "{a} / 2", "-{a}"),
    *("{a}.tanh()", "{a}.sigmoid()", "{a}.sin()", "{a}.relu()", "{a}.abs()", "{a} ** 2"),
    *("{a} / ({b} * {b} + 1)", "torch.maximum({a}, {b})", "{a}.clamp(-1, 1)", "{a}.clone()"),
    *("torch.where({a} > 0, {b}, {c})", "{a}.softmax(-1)", "{a}.log_softmax(0)", "{a}.sum()"),
    *("{a}.sum(0)", "{a}.mean(-1, keepdim=True)", "{a}.logsumexp(-1)", "{a}.cumsum(-1)"),
    *("{a}.flip(-1)", "{a}.roll({k}, 0)", "{a}.tril()", "{a}.repeat(2, 1, 1)", "{a} @ {b}.mT"),
    *("torch.cat([{a}, {b}], -1)", "torch.stack([{a}, {b}])", "{a}[{b} > 0]", "{a}.double()"),
    *(F + ".gelu({a})", F + ".linear({a}, {b})", F + ".pad({a}, (1, {k}))", F + ".dropout({a})"),
    *(F + ".layer_norm({a}, {a}.shape[-1:], eps=0.5)", "{a} + {b}.sum().item()"),
    *("{a}.index_select(-1, torch.tensor([0, 0]))", "torch.mul(*{a}.expand(2, -1, -1))"),
)
VIEWS = tuple(view for view in base.VIEWS if "uint8" not in view)
WRITES = (
    "{a}.add_({b})",
    "{a} *= s",
    "{a}.mul_({b})",
    "{a}.clamp_(-1, 1)",
    "{a}[0] = {k}",
    "with torch.no_grad(): {a}.add_({b})",
)
ACTIONS = ("backward", "grad", "grad", "twice", "change", "hook", "retain")
assert set(WRITES) <= set(base.WRITES)

_choice, _size = st.integers(0, 5), st.sampled_from((3, 4, 2, 5, 1, 8, 17))
_template = st.sampled_from(SMOOTH * 3 + VIEWS + WRITES)
_input = st.tuples(
    st.sampled_from([*base.LAYOUTS, "same"]), st.sampled_from([base.TRACKED] * 3 + ["float32"])
)
programs = st.builds(
    base.Program,
    st.lists(_input, min_size=1, max_size=3),
    st.lists(
        st.tuples(_template, st.tuples(_choice, _choice, _choice), st.integers(0, 2)),
        min_size=4,
        max_size=12,
    ),
    st.lists(_choice, min_size=1, max_size=3),
    st.lists(st.tuples(_size, _size, st.integers(-2, 3)), min_size=2, max_size=3),
)
scripts = st.lists(
    st.tuples(st.sampled_from(ACTIONS), _choice, _choice, st.booleans()), min_size=1, max_size=4
)


def _act(action, source, target, keeps, seen):
    if action == "backward":
        source.backward(weights_for([source])[0], retain_graph=keeps)
    elif action == "grad":
        options = {"retain_graph": keeps, "allow_unused": True}
        seen += torch.autograd.grad(source, target, weights_for([source]), **options)
    elif action == "twice":
        (slope,) = torch.autograd.grad(source.sum(), target, create_graph=True, allow_unused=True)
        if slope is not None:
            (slope.square().sum() + source.sum()).backward(retain_graph=keeps)
    elif action == "change":
        target.detach().as_strided((min(target.numel(), 1),), (1,)).add_(1)
    elif action == "hook":
        _ = target.grad_fn  # torch crashes if a view that was changed renews it inside the call
        target.register_hook(lambda grad: grad if grad is None else grad * 2)
    else:
        target.retain_grad()


def play(function, args, script):
    """All that the script saw, up to the error that ended it, and the number of our nodes."""
    torch.default_generator.manual_seed(0)
    args = duplicate(args)
    results = function(*args)
    sources = [tensor for tensor in results if tensor.requires_grad]
    targets = [tensor for tensor in (*args[1:], *results) if tensor.requires_grad]
    seen, nodes = [tensor.detach().clone() for tensor in results], fused_nodes(*sources)
    for action, source, target, keeps in [*script, ("backward", 0, 0, False)] if sources else ():
        try:
            _act(
                action, sources[source % len(sources)], targets[target % len(targets)], keeps, seen
            )
        except RuntimeError as error:
            # Which gradients had arrived by then, and which of two errors comes first, is open.
            is_saved = "second time" in str(error) or "inplace operation" in str(error)
            return seen, "a saved tensor" if is_saved else str(error)[:40], nodes
    return seen + [tensor.grad for tensor in targets], None, nodes


def check_program(program, script, tally):
    source, scope = base.source_of(program), {"torch": torch}
    exec(source, scope)
    plain = scope["program"]
    jitted = emberjit.jit(plain, strict=True)
    for call in program.calls:
        args = base.arguments(program, *call)
        try:
            expected, error, _ = play(plain, args, script)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        try:
            for _ in range(2):
                actual, raised, nodes = play(jitted, args, script)
                assert raised == error, f"eager raises {error!r}, and we raise {raised!r}"
                assert_close(expected, actual, least=2e-4)
        except Exception as failure:
            failure.add_note(f"{source}\n{program.inputs} at {call} of {program.calls}\n{script}")
            raise
        tally["replayed" if nodes else "right but not replayed"] += 1
    tally["programs"] += 1


def run_programs(count, seed, *, shrink=True):
    """Raises for the first program that differs. `replayed` counts calls that made our nodes."""
    tally, phases = Tally(), [hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink]
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    @hypothesis.seed(seed)
    @settings
    @hypothesis.given(programs, scripts)
    def agrees(program, script):
        check_program(program, script, tally)

    with small_nodes(), warnings.catch_warnings(action="ignore"):
        agrees()
    return tally


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    return run_programs(options.count, options.seed).report()


if __name__ == "__main__":
    sys.exit(main())
