"""The intermediate representation: typed graphs of operations, what they mean, and how they are optimised."""
