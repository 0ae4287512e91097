"""Readers of data files. None unpickles, and none trusts a size that a file claims."""
