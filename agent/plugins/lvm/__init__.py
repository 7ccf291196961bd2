"""The free space of LVM volume groups, in units that pods can request."""
