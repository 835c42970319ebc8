"""Run NumPy code on stand-ins for its arrays, and keep the arithmetic that it did as a graph."""

from fastgtd.tracing import functions  # noqa: F401  (importing it fills the tables that stand-ins dispatch to)
