"""Tensor's methods: torch's arguments, checks and type rules, in front of the ops on raw arrays.

`Tensor` is built from these functions, so they reach its module, as `core`, only when called.
"""
