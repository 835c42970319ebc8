"""Time a sweep, and decide whether it has become slower."""
