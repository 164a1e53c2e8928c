"""Configures structured logging to stderr, in one format for gazeserve and its libraries."""

import logging
import sys
import warnings

import structlog
from structlog.typing import Processor

from gazeserve.settings import Settings


def configure_logging(settings: Settings) -> None:
    """Set up structlog and the standard `logging` module from `settings.log_level` and `settings.log_format`."""
    use_text_format = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    shared_processors: list[Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.CallsiteParameterAdder([structlog.processors.CallsiteParameter.PROCESS]),
        structlog.processors.format_exc_info,  # omits local variables, which hold frames and session IDs
    ]
    structlog.configure(
        processors=[*shared_processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.make_filtering_bound_logger(settings.log_level),
        cache_logger_on_first_use=True,
    )
    text_renderer = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
    )
    renderer: Processor = text_renderer if use_text_format else structlog.processors.JSONRenderer()
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=shared_processors))
    # Below WARNING, libraries log request contents.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("gazeserve").setLevel(settings.log_level.upper())
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # logs each malformed body
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about clients' image metadata, which the operator cannot fix
