"""The protocol version, which every connection states, and the paths and headers that all sides share.

Versions can differ because a background server outlives an upgrade of the package.
"""

PROTOCOL = 2
PROTOCOL_HEADER = "taskyard-protocol"
SERVERS_HEADER = "taskyard-servers"  # their addresses, in the answers of a leader that has a standby
API = "/api/v1"
WORKER_PATH = f"{API}/link"
IDLE_PARAMETER = "idle"  # in the query of WORKER_PATH: the worker runs nothing as it connects
SESSION_PATH = f"{API}/session"
BACKUP_PATH = "/server/backup"
# These routes are the same in every release. They let an admin make a backup before the restart that completes an
# upgrade, and let a worker of the last release finish its Python calls after it.
STABLE_PATHS = (BACKUP_PATH, "/blobs/{blob}")
# These are a runner's answers to its agent.
FREE = b"."  # it is ready for a batch
STALE = b"!"  # a file that it has imported has changed, so it ran none of the batch


def mismatch(theirs: str, peer: str) -> str:
    """Return the error message for a peer, such as "worker", that speaks another protocol than the server."""
    return (
        f"the server speaks protocol {PROTOCOL} and this {peer} speaks protocol {theirs}.\n"
        "Install the same release for both, then run `taskyard server restart`; running tasks carry on."
    )
