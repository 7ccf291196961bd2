"""Turns the GPU limits and annotations of HAMi's pods into claims."""
