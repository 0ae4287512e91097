"""DistributedSampler, where torch programs look for it."""

from impl.parallel.sampler import DistributedSampler

__all__ = ["DistributedSampler"]
