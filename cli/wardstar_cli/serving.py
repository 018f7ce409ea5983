"""Process setup shared by `hub serve` and `node serve`."""

import logging
import signal
import sys

import structlog
from structlog.typing import Processor


def configure_service(as_json: bool = False) -> None:
    """Send logs to stderr as text or JSON, and make SIGTERM exit cleanly with status 0."""
    # Use plain tracebacks: rich ones print local variables, which may hold patient values.
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    text_renderer = structlog.dev.ConsoleRenderer(
        colors=False, exception_formatter=structlog.dev.plain_traceback, pad_event_to=0
    )
    renderer: Processor = structlog.processors.JSONRenderer() if as_json else text_renderer
    # Unlike `print`, a logging handler does not raise when the disk is full.
    logger = logging.Logger("wardstar")
    logger.addHandler(logging.StreamHandler())
    logging.raiseExceptions = False
    structlog.configure(processors=[*processors, renderer], logger_factory=lambda *_: logger)
    library_handler = logging.StreamHandler()
    library_handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=processors))
    logging.basicConfig(level=logging.WARNING, handlers=[library_handler])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
