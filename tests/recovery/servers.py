"""Which nats-server the tests of clusters use."""

from tests.support.nats import NatsServer

OLDEST_CLUSTERED = (2, 10, 27)


def cluster_server():
    """The binary, its version, and why it cannot be used, if it cannot."""
    server = NatsServer(".")
    version = ".".join(map(str, server.version))
    objection = f"A cluster needs nats-server 2.10.27 or later, not {version}. Name one in NATS_SERVER."
    return server.binary, version, objection if server.version < OLDEST_CLUSTERED else None
