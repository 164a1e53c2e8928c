"""The checks of `gazeserve doctor`. Each returns a one-line summary, or raises an error that names the problem."""

import asyncio
import tempfile
from collections.abc import Callable

from gazeserve.errors import InvalidInput, ServiceUnavailable
from gazeserve.models.registry import ModelRegistry
from gazeserve.schemas.records import Session
from gazeserve.serving.cpu_allocation import allocate_cores, count_usable_cores
from gazeserve.serving.device_selection import open_device_router
from gazeserve.serving.runtime import open_backend
from gazeserve.sessions.store import SessionStore
from gazeserve.settings import Settings, check_unauthenticated_access, find_unknown_variables

PROBE_SESSION_TTL_S = 60


def _check_settings(settings: Settings) -> str:
    check_unauthenticated_access(settings)
    if unknown_variables := find_unknown_variables():
        raise InvalidInput(
            f"Unknown settings in the environment: {', '.join(unknown_variables)}."
            " `gazeserve serve --help` lists the valid ones."
        )
    if settings.record_dir:
        try:
            settings.record_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=settings.record_dir).close()
        except OSError as error:
            raise InvalidInput(f"GAZESERVE_RECORD_DIR is not a writable directory: {error}") from None
    authentication = "with an API key" if settings.api_key else "without an API key"
    recording_suffix = ", recording allowed" if settings.record_dir else ""
    return f"{settings.host} port {settings.port}, {authentication}{recording_suffix}"


def _check_models(settings: Settings) -> str:
    models = ModelRegistry(settings.model_dir)
    model_ids = ", ".join([*(model.id for model in models.models), models.require_enhancer().id])
    return f"checksums match for {model_ids}; the default is {models.resolve_model(settings.model).id}"


def _check_device(settings: Settings) -> str:
    """Run the networks once. Like a first start, it downloads and compiles whatever is missing from the cache."""
    models = ModelRegistry(settings.model_dir)
    engine = open_device_router(models, settings).engine
    process_count, worker_count = allocate_cores(count_usable_cores(), settings.processes, settings.workers)
    return (
        f"the face and gaze networks ran on {engine.name}; processes: {process_count}, workers in each: {worker_count}"
    )


def _check_store(settings: Settings) -> str:
    asyncio.run(_create_and_delete_session(settings))
    return f"wrote, read and deleted a session in {'Redis' if settings.redis_url else settings.state_dir}"


async def _create_and_delete_session(settings: Settings) -> None:
    backend = open_backend(settings)
    try:
        store = SessionStore(backend, settings.max_sessions, settings.max_samples)
        context = await store.create_session(Session(model="doctor", ttl_s=PROBE_SESSION_TTL_S))
        await store.delete_session(context.session.id)
    except ServiceUnavailable as error:
        cause = str(error.__cause__ or "")
        raise ServiceUnavailable(str(error) if cause in str(error) else f"{error}: {cause}") from error
    finally:
        await backend.close()


DIAGNOSTIC_CHECKS: dict[str, Callable[[Settings], str]] = {
    "settings": _check_settings,
    "models": _check_models,
    "device": _check_device,
    "store": _check_store,
}
