"""Checks on an emulated machine with systemd as PID 1, cgroup v2 and the systemd cgroup driver."""
