"""Tensor's functions: torch's arguments, checks and type rules, in front of the ops on raw arrays.

`table.py` makes them the methods of `Tensor`, so they reach its module, as `core`, only when
called. They have torch's names, some of which hide Python's own within their module.
"""
