"""Arithmetic on loop bounds and offsets. Constants are folded here, as no IR pass will."""

from __future__ import annotations

from typing import TypeAlias

from emberjit.backends.cpu.builder import Function

Integer: TypeAlias = int | str
"""A constant, or the name of an i64."""


def add(f: Function, left: Integer, right: Integer) -> Integer:
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    if 0 in (left, right):
        return right if left == 0 else left
    return f.emit(f"add nsw i64 {left}, {right}")


def subtract(f: Function, left: Integer, right: Integer) -> Integer:
    if isinstance(right, int):
        return add(f, left, -right)
    return f.emit(f"sub nsw i64 {left}, {right}")


def multiply(f: Function, left: Integer, right: Integer) -> Integer:
    if isinstance(left, int) and isinstance(right, int):
        return left * right
    if 0 in (left, right):
        return 0
    if 1 in (left, right):
        return right if left == 1 else left
    return f.emit(f"mul nsw i64 {left}, {right}")


def divide(f: Function, top: Integer, bottom: Integer) -> Integer:
    """Of a number that is not negative by a positive one."""
    if isinstance(top, int) and isinstance(bottom, int):
        return top // bottom
    return top if bottom == 1 else f.emit(f"udiv i64 {top}, {bottom}")


def least(f: Function, left: Integer, right: Integer) -> Integer:
    if isinstance(left, int) and isinstance(right, int):
        return min(left, right)
    return f.call("i64", "llvm.smin.i64", [("i64", str(left)), ("i64", str(right))])
