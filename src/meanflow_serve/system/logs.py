"""Logging configuration: one line of text or JSON per record."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
        }
        return json.dumps(entry | getattr(record, "fields", {}))


@dataclass(frozen=True)
class LoggingConfig:
    """The log level and format. It is picklable, so a child process can apply its parent's."""

    level: int = logging.INFO
    format: LogFormat = "text"

    def apply(self) -> None:
        handler = logging.StreamHandler()
        if self.format == "json":
            handler.setFormatter(_JsonFormatter())
        for name, level in (("meanflow_serve", self.level), ("uvicorn", logging.WARNING)):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [handler], False
            logger.setLevel(level)

    @classmethod
    def from_current_logger(cls) -> "LoggingConfig":
        logger = logging.getLogger("meanflow_serve")
        is_json = any(isinstance(handler.formatter, _JsonFormatter) for handler in logger.handlers)
        return cls(logger.level, "json" if is_json else "text")


@contextmanager
def suppress_info_logs(enabled: bool = True) -> Iterator[None]:
    """Logs only warnings and errors in the block, to avoid repeating progress messages."""
    logger = logging.getLogger("meanflow_serve")
    level = logger.level
    logger.setLevel(max(level, logging.WARNING) if enabled else level)
    try:
        yield
    finally:
        logger.setLevel(level)
