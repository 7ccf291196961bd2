"""Device plugins and node controllers for Kubernetes, in one process."""

__version__ = "0.1.0"
