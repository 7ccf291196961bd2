"""Device health as Node labels, a condition and Events."""
