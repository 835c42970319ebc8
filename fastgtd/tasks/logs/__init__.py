"""Logs of transitions: from files and tables to columns, from columns to arrays, and from those to a checked `Log`."""

from fastgtd.tasks.logs.log import Log, read_log

__all__ = ["Log", "read_log"]
