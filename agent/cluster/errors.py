"""How talk with the API server fails: one type for each thing a caller would do about it."""

from agent.errors import AgentError


class ApiError(AgentError):
    """A request failed. As itself: the server rejected it, and would do so again."""


class NotFoundError(ApiError):
    """The object does not exist; for a collection, its CRD is not installed."""


class ConflictError(ApiError):
    """The object exists already, or has moved on: read it again and recompute."""


class ForbiddenError(ApiError):
    """Our identity may not do this. The message names the verb and the resource."""


class BudgetError(ApiError):
    """A disruption budget does not allow this pod's eviction now."""


class ExpiredError(ApiError):
    """The server cannot continue from this resourceVersion or page: list again."""


class UnavailableError(ApiError):
    """No usable answer came, so the outcome is unknown. Trying again later may work."""


class CredentialsError(UnavailableError):
    """The credentials cannot be read, or the server does not accept them."""


class NoCredentialsError(CredentialsError):
    """There is no kubeconfig, which is normal on a node that has not joined a cluster yet."""
