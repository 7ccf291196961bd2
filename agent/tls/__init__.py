"""Certificates: making them, reading them and serving with them."""
