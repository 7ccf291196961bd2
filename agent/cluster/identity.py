"""Which Node is ours. Both functions raise `UnavailableError` if the server cannot be asked."""

import os
import socket

from agent.cluster.client import Client
from agent.cluster.errors import ApiError, UnavailableError
from agent.cluster.kinds import SELF_REVIEWS
from agent.tls import x509


async def node_name(setting: str | None, client: Client) -> str:
    """The last resort is kubelet's too: the host name in lower case."""
    return (
        setting
        or os.environ.get("NODE_NAME")
        or await kubelet_node(client)
        or socket.gethostname().lower()
    )


async def kubelet_node(client: Client) -> str | None:
    """The node whose kubelet our credentials are for, if any. Waits until there are some."""
    credentials, _ = await client.connection.opened()
    if not (credentials.token or credentials.impersonation):
        return await x509.node_name_aside(credentials.certificate)
    try:  # Only the server knows whom a token stands for.
        review = await client.create(SELF_REVIEWS, {})
    except UnavailableError:
        raise
    except ApiError:
        return None
    user: str = review.get("status", {}).get("userInfo", {}).get("username", "")
    return user.removeprefix(x509.NODE_USER) if user.startswith(x509.NODE_USER) else None
