from taskyard.core.state.backlog_limit import BacklogLimit  # noqa: F401
