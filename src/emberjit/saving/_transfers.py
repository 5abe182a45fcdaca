"""Writing and reading a checkpoint, alone or with other ranks, at once or in the background."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from emberjit.saving import _container, _folders
from emberjit.saving._atomic import PathLike, locate, require_file_name
from emberjit.saving._capture import capture
from emberjit.saving._changes import changing_state
from emberjit.saving._fields import blaming
from emberjit.saving._matching import Matcher
from emberjit.saving._packing import pack
from emberjit.saving._plans import Plan, Problem, Refusal
from emberjit.saving._ranks import Ranks, write_folder
from emberjit.saving._sources import KIND, VERSION, Source

if TYPE_CHECKING:
    from concurrent.futures import Future

_writers: list[threading.Thread] = []


class MismatchError(ValueError, RuntimeError):
    """A checkpoint does not fit the objects. `load_state_dict` raises either kind for that."""


def save(given: PathLike, objects: Mapping[str, Any], background: bool) -> Future[None] | None:
    path = locate(given)
    _wait_for_writers()
    ranks = Ranks(background)
    is_folder = ranks.are_grouped or (path / _folders.INDEX).is_file()
    if not is_folder:
        require_file_name(given)
    write = Ranks().all(functools.partial(_take, ranks, path, is_folder, objects, background))
    if background:
        return _start(write, path)
    write()
    return None


def _take(
    ranks: Ranks, path: Path, is_folder: bool, objects: Mapping[str, Any], copy: bool
) -> Callable[[], None]:
    """Take what is to be saved, and return what writes it."""
    document, tensors = capture(objects)
    packed = pack(tensors, copy)
    if is_folder:
        return functools.partial(write_folder, ranks, path, document, packed)
    entries = _container.prepare(document, packed)
    return functools.partial(_container.commit, path, KIND, VERSION, entries)


def _start(job: Callable[[], None], path: Path) -> Future[None]:
    """The thread is no daemon, so Python waits for it before it exits."""
    from concurrent.futures import Future

    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            job()
        except BaseException as error:
            # Nobody may ever look at the future.
            logging.getLogger("emberjit").error("could not save %s: %s", path, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    thread = threading.Thread(target=run, name="emberjit checkpoint", daemon=False)
    thread.start()
    _writers.append(thread)
    return future


def _wait_for_writers() -> None:
    """So saves land in order, a restore sees the last one, and there is one snapshot at most."""
    for thread in list(_writers):
        if thread is not threading.current_thread():
            thread.join()
            with contextlib.suppress(ValueError):
                _writers.remove(thread)


@contextlib.contextmanager
def opened(path: Path, rank: int = 0) -> Iterator[tuple[int, Source]]:
    """The version of a file or a folder, and what it holds."""
    with contextlib.ExitStack() as stack, blaming(path):
        if path.is_dir():
            version, saved = _folders.open_folder(path, stack)
        else:
            file = stack.enter_context(_container.Reader(path, {KIND: VERSION}))
            version, saved = file.version, [(file.document, file.tensors)]
        yield version, Source(saved, rank)


def restore(given: PathLike, objects: MutableMapping[str, Any], partial: bool) -> None:
    path, ranks = locate(given), Ranks()
    _wait_for_writers()
    with contextlib.ExitStack() as stack:
        _, source = ranks.all(lambda: stack.enter_context(opened(path, ranks.rank)))
        plan, is_reshaped = Plan(source, partial), source.world_size != ranks.size
        restored, differing = ranks.all(lambda: _match(plan, objects, is_reshaped))
        problems = _of_all_ranks(ranks.each(lambda: plan.problems), is_reshaped)
        if problems and not partial:
            raise _mismatch(path, problems, plan.doubts)
        if differing:
            warnings.warn(
                f"{path} was saved by {source.world_size} ranks, and is restored on {ranks.size}. "
                f"Rank {ranks.rank} takes rank {ranks.rank % source.world_size}'s "
                f"{', '.join(map(repr, differing))}, of which the others saved other values",
                stacklevel=3,
            )
        ranks.all(plan.prepare)
        with changing_state():
            with plan.undoing() as run_attempts:
                ranks.all(lambda: _attempt(run_attempts, plan, path))
            plan.commit()
            objects.update(
                {name: one for name, one in restored.items() if one is not objects[name]}
            )


def _match(plan: Plan, objects: Mapping[str, Any], merges: bool) -> tuple[Any, list[str]]:
    tree, differing = plan.source.merged_tree() if merges else (plan.source.tree(), [])
    with torch.inference_mode(False), torch.no_grad():
        restored = Matcher(plan).members(objects, tree, "")
        while plan.postponed:
            plan.postponed.pop(0)()
    return restored, differing


def _of_all_ranks(found: list[list[Problem]], is_reshaped: bool) -> list[Problem]:
    """Where ranks share out what others saved, a key is unexpected if none of them takes it."""
    everywhere = set(found[0]).intersection(*found)
    return [
        problem
        for problem in dict.fromkeys(one for listed in found for one in listed)
        if not is_reshaped or problem.kind != "unexpected" or problem in everywhere
    ]


def _attempt(run: Callable[[], None], plan: Plan, path: Path) -> None:
    try:
        run()
    except Refusal as refusal:
        key, error = refusal.args
        refused = Problem("mismatched", key, f"loading it raised {type(error).__name__}: {error}")
        raise _mismatch(path, [refused], plan.doubts) from error


def _mismatch(path: Path, problems: list[Problem], doubts: list[Problem]) -> MismatchError:
    caveat = "unless its own code allows for that"
    problems = problems + [
        one._replace(detail=f"{one.detail}, {caveat}".lstrip(", ")) for one in doubts
    ]
    lines = [
        f"\n  {kind} {key!r}{': ' * bool(detail)}{detail}"
        for kind, key, detail in sorted(problems, key=lambda problem: problem.kind)
    ]
    return MismatchError(f"{path} does not fit, so nothing was restored:{''.join(lines)}")
