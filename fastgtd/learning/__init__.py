"""A rule, its step sizes and its modifiers, put together into one update and traced into a program."""
