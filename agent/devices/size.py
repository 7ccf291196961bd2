"""How long a device list may be before it slows kubelet down."""

# With the feature gate ResourceHealthStatus, a first list costs kubelet the listed IDs times the
# held ones, under its device lock. Two lists of 14,000, half held, stopped it for over a minute.
HARMLESS_IDS = 2048


def too_many_ids(resource: str, count: int, remedy: str) -> str:
    """Return a warning, or nothing for a list that is short enough."""
    if count <= HARMLESS_IDS:
        return ""
    return (
        f"{resource} has {count} IDs, and with ResourceHealthStatus (on from Kubernetes 1.36) "
        f"kubelet starts no pod for a while after each restart once many are held; {remedy}"
    )
