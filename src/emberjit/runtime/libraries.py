"""The one table of what a library's modules need beyond `__call__` and `forward`."""

from __future__ import annotations

from typing import NamedTuple


class Entries(NamedTuple):
    """`methods` are compiled, and so is whatever function is stored under a name in `functions`.

    `of_original` are methods that run plainly on the original: they fill the shared `__dict__`
    with closures over the module, or call it on placeholders that are not worth a recording.
    A module `rehearses` if its first calls always make state, so that their recordings would never
    fit again: those calls are plain.
    """

    methods: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()
    of_original: tuple[str, ...] = ()
    rehearses: bool = False


# By the top package and the name of the nearest base class, so that no library is imported.
_ENTRIES = {
    ("keras", "Layer"): Entries(methods=("stateless_call",), rehearses=True),
    ("keras", "Model"): Entries(
        methods=("stateless_call", "train_step", "test_step", "predict_step"),
        functions=("train_function", "test_function", "predict_function"),
        of_original=(
            *("make_train_function", "make_test_function", "make_predict_function"),
            "_symbolic_build",
        ),
        rehearses=True,
    ),
}


def further_entries(cls: type) -> Entries | None:
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
    return next((_ENTRIES[name] for name in names if name in _ENTRIES), None)
