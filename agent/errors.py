"""The errors that reach a person. Their text names the cause and the remedy."""


class AgentError(Exception):
    """A failure that is understood, so it is shown as one message and without a traceback."""


class ConfigError(AgentError):
    """The configuration cannot be used. Holds every problem that was found."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class AllocationError(AgentError):
    """A plugin cannot give a container these devices. Kubelet then fails the pod for good."""


def describe(error: BaseException) -> str:
    """Say in one line what went wrong, looking through the groups that TaskGroup raises."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, AgentError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
