"""Logging in calls. A runner has the client's levels, and its records go to the client's handlers with each result.

A record is also written to the call's stderr at once, so `taskyard logs` shows it while the call runs.
"""

import logging
import pickle
import sys
from typing import NamedTuple

from taskyard.pickling import SCALARS, dumps

_MOST_RECORDS = 100_000  # of one call, that wait in the runner's memory
_MARK = b"L"  # ends a result that has records after its pickle, which itself ends in a full stop
_LENGTH_BYTES = 8
_PLAIN = logging.Formatter()

_Sent = tuple[str, list[str], dict[str, object]]  # the logger, the files that the runner writes itself, and the record
_PRINTED = ""  # among a record's fields: the text that the runner wrote to stderr for it, if any


class LoggerConfig(NamedTuple):
    """The configuration of one of the client's loggers."""

    name: str  # empty for the root
    level: int
    propagates: bool
    is_disabled: bool
    handler_level: int | None  # the lowest of its handlers'. None if it has no handler
    formatter: bytes | None


class Config(NamedTuple):
    """The client's logging configuration. `disabled_level` is what it passed to `logging.disable`."""

    disabled_level: int
    level_names: dict[str, int]
    loggers: list[LoggerConfig]


def capture() -> Config | None:
    """Return the client's loggers that differ from the defaults, or None if logging is as in a new process."""
    found = [each for each in list(logging.root.manager.loggerDict.values()) if isinstance(each, logging.Logger)]
    loggers = [config for logger in (logging.root, *found) if (config := _config_of(logger))]
    if not loggers and not logging.root.manager.disable:
        return None
    return Config(logging.root.manager.disable, logging.getLevelNamesMapping(), loggers)


def _config_of(logger: logging.Logger) -> LoggerConfig | None:
    """Return a logger's configuration, or None if it has the defaults."""
    is_root = logger is logging.root
    handlers = [handler for handler in logger.handlers if not isinstance(handler, logging.NullHandler)]
    has_default_level = logger.level == (logging.WARNING if is_root else logging.NOTSET)
    if has_default_level and logger.propagate and not logger.disabled and not handlers:
        return None
    plain = (handler.formatter for handler in handlers if type(handler.formatter) is logging.Formatter)
    formatter = next(map(dumps, plain), None)
    level = min((handler.level for handler in handlers), default=None)
    name = "" if is_root else logger.name
    return LoggerConfig(name, logger.level, logger.propagate, logger.disabled, level, formatter)


class Relay:
    """A runner's stand-in for the client's handlers."""

    def __init__(self) -> None:
        self.records: list[_Sent] = []
        self.forwards = False
        self.last_printed: logging.LogRecord | None = None  # a record passes the handlers of several loggers
        self._handlers: list[_Handler] = []

    def configure(self, config: Config | None, *, forwards: bool) -> None:
        """Replace the last client's configuration. Records that wait are dropped, since they come from imports."""
        self.records, self.forwards = [], forwards
        while self._handlers:
            handler = self._handlers.pop()
            handler.logger.removeHandler(handler)
        if config is None:
            return
        logging.disable(config.disabled_level)
        for name, level in config.level_names.items():
            if level and logging.getLevelName(name) != level:
                logging.addLevelName(level, name)
        for each in config.loggers:
            logger = logging.getLogger(each.name)
            logger.setLevel(each.level)
            logger.propagate, logger.disabled = each.propagates, each.is_disabled
            if each.handler_level is not None:
                self._handlers.append(handler := _Handler(self, logger, each.handler_level))
                handler.setFormatter(pickle.loads(each.formatter) if each.formatter else None)
                logger.addHandler(handler)

    def attach_records(self, result: bytes) -> bytes:
        """Append the waiting records to the pickle of a result or an error. Unpickling ignores them."""
        records, self.records = self.records, []
        content = pickle.dumps(records)
        return result + content + len(content).to_bytes(_LENGTH_BYTES) + _MARK


class _Handler(logging.Handler):
    """Prints a record to the runner's stderr, and keeps it for the client's handlers."""

    def __init__(self, relay: Relay, logger: logging.Logger, level: int) -> None:
        super().__init__(level)
        self._relay, self.logger = relay, logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            plain = _PLAIN.format(record)  # this also puts the traceback into `exc_text`
            others = self.logger.handlers
            if self._relay.forwards:
                self._keep(record, [each.baseFilename for each in others if isinstance(each, logging.FileHandler)])
            is_printed = any(getattr(each, "stream", None) in (sys.stdout, sys.stderr) for each in others)
            if not is_printed and record is not self._relay.last_printed:
                self._relay.last_printed = record
                try:
                    text = self.format(record)
                except ValueError:  # the format has a field that only a filter of the client adds
                    text = plain
                print(text, file=sys.stderr)
                if self._relay.forwards and len(self._relay.records) <= _MOST_RECORDS:
                    self._relay.records[-1][2][_PRINTED] = text + "\n"
        except Exception:
            self.handleError(record)  # as every handler does

    def _keep(self, record: logging.LogRecord, files: list[str]) -> None:
        """Add a record to those that go to the client. `files` are the log files that the runner has written it to."""
        records = self._relay.records
        if len(records) > _MOST_RECORDS:
            return
        fields = {name: value if type(value) in SCALARS else str(value) for name, value in vars(record).items()}
        fields |= {"msg": record.getMessage(), "args": None, "exc_info": None}
        if len(records) == _MOST_RECORDS:
            fields["msg"] = f"This call logged over {_MOST_RECORDS:,} records. `taskyard logs` has the rest."
        records.append(("" if self.logger is logging.root else self.logger.name, files, fields))


def replay_all(results: list[bytes]) -> None:
    """Replay the log records of each of these results."""
    for result in results:
        if result[-1:] == _MARK:  # checked here too, since a `map` of tiny calls would notice a call for each
            replay(result)


def _records_of(result: bytes) -> list[_Sent]:
    """Return the records at the end of a result that has some."""
    end = len(result) - len(_MARK) - _LENGTH_BYTES
    records: list[_Sent] = pickle.loads(result[end - int.from_bytes(result[end : end + _LENGTH_BYTES]) : end])
    return records


def printed_with(result: bytes) -> list[str]:
    """Return what the runner wrote to the call's stderr for the records that came with a result."""
    records = _records_of(result) if result.endswith(_MARK) else []
    return [str(fields[_PRINTED]) for _, _, fields in records if _PRINTED in fields]


def replay(result: bytes) -> None:
    """In the client, give the records that came with a result to the handlers that they were meant for."""
    if not result.endswith(_MARK):
        return
    for logger, written, fields in _records_of(result):
        fields.pop(_PRINTED, None)
        record = logging.makeLogRecord(fields)
        for handler in list(logging.getLogger(logger).handlers):
            if record.levelno >= handler.level and getattr(handler, "baseFilename", None) not in written:
                try:
                    if logging.getLogger(record.name).filter(record):
                        handler.handle(record)
                except Exception:  # a faulty handler or filter must not cost the results
                    handler.handleError(record)
