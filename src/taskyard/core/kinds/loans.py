from taskyard.core.scheduling.loans import _record as _book  # noqa: F401
