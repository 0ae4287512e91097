"""Data parallelism that sends less, or less widely, built on the two hooks of `Strategy`."""
