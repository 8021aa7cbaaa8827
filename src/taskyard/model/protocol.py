"""The version that every connection starts with. A background server outlives an upgrade of the package."""

PROTOCOL = 2
PROTOCOL_HEADER = "taskyard-protocol"
SERVERS_HEADER = "taskyard-servers"  # their addresses, in the answers of a leader that has a standby
API = "/api/v1"
WORKER_PATH = f"{API}/link"
SESSION_PATH = f"{API}/session"


def mismatch(theirs: str, peer: str) -> str:
    return (
        f"the server speaks protocol {PROTOCOL} and this {peer} speaks protocol {theirs}.\n"
        "Install the same release for both, then run `taskyard server restart`; running tasks carry on."
    )
