"""What runs are measured against, and when: the divergence check and the exact errors."""

from typing import Literal

# Of checkpoints. It stands here so that reading tables need not load SciPy.
Spacing = Literal["linear", "log"]
