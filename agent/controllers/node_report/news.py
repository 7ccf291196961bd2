"""Decides which Events tell of cordons, drains and withheld capacity. Pure."""

from collections.abc import Iterator, Mapping, Set

from agent.cluster.summary import Summary

States = Mapping[tuple[str, str], str]
"""The reason, by device and state."""

# By state: the Event's reason when it begins, and when it ends.
_EVENTS = {
    "cordoned": ("DeviceCordoned", "DeviceUncordoned"),
    "draining": ("DeviceDraining", "DeviceDrained"),
    "withheld": ("CapacityWithheld", ""),
}


def states_in(summary: Summary | None) -> States:
    resources = summary.resources if summary else ()
    whys = (why for resource in resources for why in resource.why)
    return {(why.device, why.state): why.reason for why in whys}


def with_hidden(before: States, now: States, listed: Set[str], *, stray_cordons: bool) -> States:
    """Add the states that the summary has stopped showing, though they have not ended.

    A cordoned GPU vanishes while it is repaired, and a cordon or a fault covers a drain.
    `stray_cordons` says that some cordon names none of the `listed` devices.
    """

    def is_hidden(device: str, state: str) -> bool:
        if state == "cordoned":
            return stray_cordons and device not in listed
        return state == "draining" and any((device, s) in now for s in ("cordoned", "unhealthy"))

    return {**{key: reason for key, reason in before.items() if is_hidden(*key)}, **now}


def events(before: States, now: States) -> Iterator[tuple[str, str]]:
    """Yield each Event's reason and message. Faults have Events of their own."""
    for (device, state), reason in now.items():
        # What is withheld changes with every volume, but a cordon's new reason is news.
        is_news = state == "cordoned" and before.get((device, state)) != reason
        if state in _EVENTS and (is_news or (device, state) not in before):
            subject = "has capacity withheld" if state == "withheld" else f"is {state}"
            yield _EVENTS[state][0], ": ".join(filter(None, [f"{device} {subject}", reason]))
    for device, state in sorted(before.keys() - now.keys()):
        if state in _EVENTS and (ended := _EVENTS[state][1]):
            yield ended, f"{device} is no longer {state}"
