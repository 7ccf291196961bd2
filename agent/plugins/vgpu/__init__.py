"""Slices of NVIDIA GPUs."""
