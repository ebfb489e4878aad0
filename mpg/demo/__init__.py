"""A generated street of facades, for the demo, the tests and the benchmarks."""

from mpg.demo.classes import CLASSES, DemoClass
from mpg.demo.street import DEFAULT_POINT_COUNT, DemoFiles, StarterClick, Street, write_demo

__all__ = [
    "CLASSES",
    "DEFAULT_POINT_COUNT",
    "DemoClass",
    "DemoFiles",
    "StarterClick",
    "Street",
    "write_demo",
]
