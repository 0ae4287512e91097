"""Runs experiments on both frameworks: experiment file -> plan -> runs -> tables -> report."""

__all__: list[str] = []
