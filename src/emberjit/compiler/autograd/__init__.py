"""Differentiation: which calls become one autograd node, what that saves, and its backward.

regions     the calls of each node
residuals   which tensors it saves, and which its backward computes again
backward    the gradient rules of a region, applied from its last call to its first
"""
