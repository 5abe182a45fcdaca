"""CPython 3.11's instructions. Later versions start from this table and say what differs."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from dis import Instruction as Source
from typing import Any

from emberjit.bytecode import awaiting, intrinsics, patterns, primitives
from emberjit.bytecode.assembler import Assembler, Translation, Translations
from emberjit.bytecode.primitives import MISSING
from emberjit.bytecode.program import Fixed

TRANSLATIONS = Translations()
translates = TRANSLATIONS.of

_BINARY = {
    "+": "add",
    "&": "and",
    "//": "floordiv",
    "<<": "lshift",
    "@": "matmul",
    "*": "mul",
    "%": "mod",
    "|": "or",
    "**": "pow",
    ">>": "rshift",
    "-": "sub",
    "/": "truediv",
    "^": "xor",
}
BINARY = {symbol: getattr(operator, f"__{name}__") for symbol, name in _BINARY.items()}
BINARY |= {f"{symbol}=": getattr(operator, f"__i{name}__") for symbol, name in _BINARY.items()}
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
CONVERSIONS = (None, str, repr, ascii)
# By flag, in the order in which they lie on the stack.
FUNCTION_ATTRIBUTES = {
    8: "__closure__",
    16: "__annotate__",
    4: "__annotations__",
    2: "__kwdefaults__",
    1: "__defaults__",
}


def argument(source: Source) -> int:
    assert source.arg is not None
    return source.arg


def same(name: str) -> Translation:
    return lambda out, source: out.emit(name)


def indexed(name: str) -> Translation:
    return lambda out, source: out.emit(name, source.arg)


def popping(count: int) -> Translation:
    def translate(out: Assembler, source: Source) -> None:
        for _ in range(count):
            out.emit("POP")

    return translate


def consuming(function: Callable[..., Any], count: int | None = None) -> Translation:
    """A call on the top `count` values, by default as many as the instruction's argument."""
    return lambda out, source: out.consume(function, count or argument(source))


def peeking(function: Callable[..., Any], *operands: int | Fixed) -> Translation:
    return lambda out, source: out.apply(function, *operands, drop=0)


def collecting(function: Callable[..., Any]) -> Translation:
    """Add the top value to a container further down."""
    return lambda out, source: out.perform(function, argument(source) + 1, 1, drop=1)


def branching(when: bool) -> Translation:
    def translate(out: Assembler, source: Source) -> None:
        out.consume(operator.truth, 1)
        out.emit("BRANCH", source.argval, when)

    return translate


def branching_on_none(when: bool) -> Translation:
    return lambda out, source: out.emit("BRANCH_IS", source.argval, when, None)


TRANSLATIONS |= {
    "POP_TOP": same("POP"),
    "PUSH_NULL": same("EMPTY"),
    "COPY": indexed("COPY"),
    "SWAP": indexed("SWAP"),
    "LOAD_FAST": indexed("LOAD"),
    "LOAD_CLOSURE": indexed("LOAD"),
    "STORE_FAST": indexed("STORE"),
    "DELETE_FAST": indexed("DELETE"),
    "MAKE_CELL": indexed("MAKE_CELL"),
    "LOAD_DEREF": indexed("LOAD_CELL"),
    "STORE_DEREF": indexed("STORE_CELL"),
    "DELETE_DEREF": indexed("DELETE_CELL"),
    "RETURN_VALUE": same("RETURN"),
    "YIELD_VALUE": same("YIELD"),
    "RERAISE": same("RERAISE"),
    "PUSH_EXC_INFO": same("PUSH_HANDLED"),
    "POP_EXCEPT": same("POP_HANDLED"),
    "UNARY_POSITIVE": consuming(operator.pos, 1),
    "UNARY_NEGATIVE": consuming(operator.neg, 1),
    "UNARY_INVERT": consuming(operator.invert, 1),
    "UNARY_NOT": consuming(operator.not_, 1),
    "BINARY_SUBSCR": consuming(operator.getitem, 2),
    "GET_ITER": consuming(iter, 1),
    "GET_AITER": consuming(awaiting.async_iterator_of, 1),
    "GET_ANEXT": peeking(awaiting.next_awaitable, 1),
    "ASYNC_GEN_WRAP": consuming(awaiting.Yielded, 1),
    "LIST_TO_TUPLE": consuming(tuple, 1),
    "BUILD_TUPLE": consuming(primitives.build_tuple),
    "BUILD_LIST": consuming(primitives.build_list),
    "BUILD_SET": consuming(primitives.build_set),
    "BUILD_SLICE": consuming(slice),
    "BUILD_STRING": consuming(primitives.build_string),
    "LIST_APPEND": collecting(list.append),
    "LIST_EXTEND": collecting(intrinsics.extend_unpacked),
    "SET_ADD": collecting(set.add),
    "SET_UPDATE": collecting(set.update),
    "DICT_UPDATE": collecting(intrinsics.update_unpacked),
    "GET_LEN": peeking(len, 1),
    "MATCH_SEQUENCE": peeking(patterns.is_sequence, 1),
    "MATCH_MAPPING": peeking(patterns.is_mapping, 1),
    "MATCH_KEYS": peeking(patterns.match_keys, 2, 1),
    "PREP_RERAISE_STAR": consuming(patterns.regroup, 2),
    "WITH_EXCEPT_START": peeking(intrinsics.exit_with, 4, 1),
}
for _direction in ("FORWARD", "BACKWARD"):
    TRANSLATIONS |= {
        f"POP_JUMP_{_direction}_IF_TRUE": branching(True),
        f"POP_JUMP_{_direction}_IF_FALSE": branching(False),
        f"POP_JUMP_{_direction}_IF_NONE": branching_on_none(True),
        f"POP_JUMP_{_direction}_IF_NOT_NONE": branching_on_none(False),
    }


@translates("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS")
def nothing(out: Assembler, source: Source) -> None:
    pass


@translates("LOAD_CONST")
def load_constant(out: Assembler, source: Source) -> None:
    out.emit("CONSTANT", source.argval)


@translates("RETURN_GENERATOR")
def start_generator(out: Assembler, source: Source) -> None:
    """The call makes the generator. This is the value that its first `send` would push."""
    out.in_preamble = False
    out.emit("CONSTANT", None)


@translates("LOAD_ASSERTION_ERROR")
def load_assertion_error(out: Assembler, source: Source) -> None:
    out.emit("CONSTANT", AssertionError)


@translates("LOAD_BUILD_CLASS")
def load_build_class(out: Assembler, source: Source) -> None:
    out.emit("LOAD_GLOBAL", "__build_class__")


@translates("LOAD_GLOBAL")
def load_global(out: Assembler, source: Source) -> None:
    if argument(source) & 1:
        out.emit("EMPTY")
    out.emit("LOAD_GLOBAL", source.argval)


@translates("STORE_GLOBAL")
def store_global(out: Assembler, source: Source) -> None:
    out.emit("GLOBALS")
    out.perform(dict.__setitem__, 1, Fixed(source.argval), 2, drop=2)


@translates("DELETE_GLOBAL")
def delete_global(out: Assembler, source: Source) -> None:
    out.emit("GLOBALS")
    out.perform(intrinsics.delete_global, 1, Fixed(source.argval), drop=1)


@translates("LOAD_ATTR")
def load_attribute(out: Assembler, source: Source) -> None:
    out.apply(getattr, 1, Fixed(source.argval), drop=1)


@translates("LOAD_METHOD")
def load_method(out: Assembler, source: Source) -> None:
    load_attribute(out, source)
    out.emit("EMPTY")


@translates("STORE_ATTR")
def store_attribute(out: Assembler, source: Source) -> None:
    out.perform(setattr, 1, Fixed(source.argval), 2, drop=2)


@translates("DELETE_ATTR")
def delete_attribute(out: Assembler, source: Source) -> None:
    out.perform(delattr, 1, Fixed(source.argval), drop=1)


@translates("STORE_SUBSCR")
def store_item(out: Assembler, source: Source) -> None:
    out.perform(operator.setitem, 2, 1, 3, drop=3)


@translates("DELETE_SUBSCR")
def delete_item(out: Assembler, source: Source) -> None:
    out.perform(operator.delitem, 2, 1, drop=2)


@translates("BINARY_OP")
def binary(out: Assembler, source: Source) -> None:
    out.consume(BINARY[source.argrepr], 2)


@translates("COMPARE_OP")
def compare(out: Assembler, source: Source) -> None:
    out.consume(COMPARISONS[source.argval], 2)


@translates("IS_OP")
def identity(out: Assembler, source: Source) -> None:
    out.consume(operator.is_not if source.arg else operator.is_, 2)


@translates("CONTAINS_OP")
def contains(out: Assembler, source: Source) -> None:
    out.apply(operator.contains, 1, 2, drop=2)
    if source.arg:
        out.consume(operator.not_, 1)


@translates("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
def jump(out: Assembler, source: Source) -> None:
    out.emit("JUMP", source.argval)


@translates("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
def jump_or_pop(out: Assembler, source: Source) -> None:
    out.apply(operator.truth, 1, drop=0)
    out.emit("BRANCH", source.argval, "TRUE" in source.opname)
    out.emit("POP")


@translates("FOR_ITER")
def for_iter(out: Assembler, source: Source) -> None:
    body = source.offset, "body"
    out.apply(next, 1, Fixed(MISSING), drop=0)
    out.emit("COPY", 1)
    out.emit("BRANCH_IS", body, False, MISSING)
    out.emit("POP")
    out.emit("POP")
    out.emit("JUMP", source.argval)
    out.place(body)


@translates("BUILD_MAP")
def build_map(out: Assembler, source: Source) -> None:
    out.consume(primitives.build_dict, 2 * argument(source))


@translates("BUILD_CONST_KEY_MAP")
def build_keyed_map(out: Assembler, source: Source) -> None:
    count = argument(source) + 1
    out.apply(primitives.build_keyed_dict, 1, *range(count, 1, -1), drop=count)


@translates("MAP_ADD")
def map_add(out: Assembler, source: Source) -> None:
    out.perform(operator.setitem, argument(source) + 2, 2, 1, drop=2)


@translates("DICT_MERGE")
def merge_keywords(out: Assembler, source: Source) -> None:
    target = argument(source) + 1
    out.emit("CALLEE", target + 2)
    out.perform(intrinsics.merge_keywords, target + 1, 2, 1, drop=2)


@translates("UNPACK_SEQUENCE")
def unpack(out: Assembler, source: Source) -> None:
    out.apply(intrinsics.unpack, 1, Fixed(source.arg), drop=1)
    out.emit("SPREAD", source.arg)


@translates("UNPACK_EX")
def unpack_starred(out: Assembler, source: Source) -> None:
    after, before = divmod(argument(source), 256)
    out.apply(intrinsics.unpack_starred, 1, Fixed(before), Fixed(after), drop=1)
    out.emit("SPREAD", before + 1 + after)


@translates("FORMAT_VALUE")
def format_value(out: Assembler, source: Source) -> None:
    if not argument(source) & 4:
        out.emit("CONSTANT", "")
    if conversion := CONVERSIONS[argument(source) & 3]:
        out.emit("SWAP", 2)
        out.consume(conversion, 1)
        out.emit("SWAP", 2)
    out.consume(format, 2)


@translates("KW_NAMES")
def keyword_names(out: Assembler, source: Source) -> None:
    out.keywords = out.code.co_consts[argument(source)]


@translates("CALL")
def call(out: Assembler, source: Source) -> None:
    out.emit("CALL", source.arg, out.keywords)
    out.keywords = ()


@translates("CALL_FUNCTION_EX")
def call_unpacked(out: Assembler, source: Source) -> None:
    call_with_tuple(out, has_keywords=bool(argument(source) & 1))


def call_with_tuple(out: Assembler, *, has_keywords: bool) -> None:
    if not has_keywords:
        out.consume(primitives.build_dict, 0)
    out.emit("SWAP", 2)
    out.emit("CALLEE", 3)
    out.apply(intrinsics.positional_arguments, 2, 1, drop=2)
    out.emit("SWAP", 2)
    out.emit("CALL_UNPACKED")


@translates("MAKE_FUNCTION")
def make_function(out: Assembler, source: Source) -> None:
    out.emit("GLOBALS")
    out.consume(primitives.make_function, 2)
    for flag, name in FUNCTION_ATTRIBUTES.items():
        if argument(source) & flag:
            out.apply(primitives.with_attribute, 1, Fixed(name), 2, drop=2)


@translates("IMPORT_NAME")
def import_name(out: Assembler, source: Source) -> None:
    out.emit("GLOBALS")
    out.emit("LOAD_GLOBAL", "__import__")
    out.apply(operator.call, 1, Fixed(source.argval), 2, Fixed(None), 3, 4, drop=4)


@translates("IMPORT_FROM")
def import_from(out: Assembler, source: Source) -> None:
    out.apply(intrinsics.import_from, 1, Fixed(source.argval), drop=0)


@translates("RAISE_VARARGS")
def raise_exception(out: Assembler, source: Source) -> None:
    if source.arg:
        out.consume(intrinsics.exception_to_raise, source.arg)
        out.emit("RAISE")
    else:
        out.emit("HANDLED")
        out.emit("RERAISE")


@translates("CHECK_EXC_MATCH")
def check_exception(out: Assembler, source: Source) -> None:
    out.apply(intrinsics.exception_matches, 2, 1, drop=1)


@translates("CHECK_EG_MATCH")
def check_group(out: Assembler, source: Source) -> None:
    unmatched = source.offset, "unmatched"
    out.consume(patterns.split_group, 2)
    out.emit("SPREAD", 2)
    out.emit("COPY", 1)
    out.emit("BRANCH_IS", unmatched, True, None)
    out.emit("SET_HANDLED")
    out.place(unmatched)


@translates("BEFORE_WITH", "BEFORE_ASYNC_WITH")
def before_with(out: Assembler, source: Source) -> None:
    out.apply(intrinsics.manager_methods, 1, Fixed("ASYNC" in source.opname), drop=1)
    out.emit("SPREAD", 2)
    out.consume(operator.call, 1)


@translates("END_ASYNC_FOR")
def end_async_for(out: Assembler, source: Source) -> None:
    finished = source.offset, "finished"
    out.apply(intrinsics.exception_matches, 1, Fixed(StopAsyncIteration), drop=0)
    out.emit("BRANCH", finished, True)
    out.emit("RERAISE")
    out.place(finished)
    out.emit("POP")
    out.emit("POP")


@translates("MATCH_CLASS")
def match_class(out: Assembler, source: Source) -> None:
    out.apply(patterns.match_class, 3, 2, Fixed(source.arg), 1, drop=3)


@translates("GET_AWAITABLE")
def get_awaitable(out: Assembler, source: Source) -> None:
    out.apply(awaiting.awaitable_of, 1, Fixed(source.arg), drop=1)


@translates("GET_YIELD_FROM_ITER")
def get_delegate(out: Assembler, source: Source) -> None:
    can_await = out.code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE)
    out.apply(awaiting.delegate_of, 1, Fixed(bool(can_await)), drop=1)


def delegate(out: Assembler, source: Source, receiver: int) -> None:
    """The whole loop of `yield from` and `await`: leaves the receiver and its result.

    What is thrown in at the yield goes to the receiver, so generators need no case for it.
    """
    send, sent, thrown, done = (
        (source.offset, name) for name in ("send", "sent", "thrown", "done")
    )
    outer = out.handler
    out.place(send)
    out.apply(awaiting.send_to, receiver, 1, drop=1)
    out.place(sent)
    out.emit("SPREAD", 2)
    out.emit("BRANCH", done, True)
    out.handler = thrown, None, False
    out.emit("YIELD")
    out.handler = outer
    out.emit("JUMP", send)
    out.place(thrown)
    out.apply(awaiting.throw_to, receiver, 1, drop=1)
    out.emit("JUMP", sent)
    out.place(done)


@translates("SEND")
def send(out: Assembler, source: Source) -> None:
    delegate(out, source, receiver=2)
    out.emit("SWAP", 2)
    out.emit("POP")
    out.emit("JUMP", source.argval)
