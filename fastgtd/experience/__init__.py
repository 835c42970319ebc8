"""Sources of transitions. To add one, write a file here with a `Source` and its `Sampler`, as `log.py` does."""
