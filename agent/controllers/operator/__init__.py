"""Intel's device-plugin custom resources, turned into DaemonSets."""
