"""Builds the ASGI application from its middleware and routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from gazeserve.api import errors
from gazeserve.api.heartbeat import send_heartbeats
from gazeserve.api.middleware.access_control import AccessControlMiddleware
from gazeserve.api.middleware.body_budget import BodyBudgetMiddleware
from gazeserve.api.middleware.metrics import MetricsMiddleware
from gazeserve.api.middleware.session_pacing import SessionPacingMiddleware
from gazeserve.api.middleware.shutdown import GracefulShutdownMiddleware
from gazeserve.api.openapi import add_openapi_security
from gazeserve.api.routes import (
    attention,
    clips,
    enhancement,
    exhibits,
    frames,
    installations,
    operations,
    recordings,
    sessions,
    streams,
    web,
)
from gazeserve.api.watchdog import run_watchdog
from gazeserve.recordings.history import add_record_directory
from gazeserve.serving.metrics import Metrics
from gazeserve.serving.runtime import Runtime, open_runtime
from gazeserve.settings import Settings

ROUTE_MODULES = (
    frames,
    streams,
    clips,
    enhancement,
    sessions,
    installations,
    exhibits,
    attention,
    recordings,
    operations,
    web,
)


def create_app(settings: Settings) -> ASGIApp:
    """Return the FastAPI application wrapped in its middleware. A request enters the last wrapper first."""
    metrics = Metrics()
    app: ASGIApp = create_fastapi_app(settings, metrics)
    app = BodyBudgetMiddleware(app, settings.body_budget_bytes)
    app = SessionPacingMiddleware(app)
    app = GracefulShutdownMiddleware(app)
    app = AccessControlMiddleware(app, settings)
    return MetricsMiddleware(app, metrics)


def create_fastapi_app(settings: Settings, metrics: Metrics) -> FastAPI:
    """Return the application with all routes. Its lifespan owns the process's `Runtime`."""

    @asynccontextmanager
    async def run_lifespan(app: FastAPI) -> AsyncIterator[dict[str, Runtime]]:
        if settings.record_dir:
            add_record_directory(settings.state_dir, settings.record_dir)
        async with (
            open_runtime(settings, metrics) as runtime,
            run_watchdog(runtime.batcher),
            send_heartbeats(lambda: runtime.batcher.is_started),
        ):
            yield {"runtime": runtime}

    app = FastAPIOffline(  # serves Swagger UI itself, not from a CDN
        title="gazeserve",
        summary="Where on a screen a person looks, from an ordinary webcam.",
        version=version("gazeserve"),
        lifespan=run_lifespan,
        responses=errors.OPENAPI_ERROR_RESPONSES,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for module in ROUTE_MODULES:
        app.include_router(module.router)
    errors.register_exception_handlers(app)
    add_openapi_security(app)
    return app
