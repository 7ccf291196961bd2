"""Intel's kinds, as its operator 0.36 deploys them. A ninth is a module and a line in `catalog`."""
