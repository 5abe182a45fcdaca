"""Keras-style layers that are torch modules, and scopes that make their calls stateless."""

from emberjit.layers.layer import Layer
from emberjit.layers.scopes import StatelessScope

__all__ = ["Layer", "StatelessScope"]
