"""Weights, states and whole models in safetensors files. Nothing is ever unpickled."""
