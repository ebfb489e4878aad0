"""Sparse voxel convolution: one interface, and several engines that implement it."""

from mpg.sparse.engine import Engine, Grid, Stencil
from mpg.sparse.selection import select_dense_backend, select_engine

__all__ = ["Engine", "Grid", "Stencil", "select_dense_backend", "select_engine"]
