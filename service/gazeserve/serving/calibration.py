"""The calibration operations that routes call: storing samples, and fitting a calibration or a profile."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from gazeserve.calibration.feature_regression import MIN_TARGET_COUNT
from gazeserve.calibration.fitting import MAX_PROFILE_SESSIONS, fit_profile
from gazeserve.calibration.geometry_change import convert_correction, is_same_setup
from gazeserve.calibration.samples import build_sample
from gazeserve.calibration.validation import PreviousFit, fit_validated_calibration
from gazeserve.errors import Conflict, InvalidInput, NotFound
from gazeserve.pipeline.types import Face
from gazeserve.schemas.calibration import Calibration, CalibrationSample, Correction, Profile, is_same_camera_id
from gazeserve.schemas.records import Installation, Session
from gazeserve.serving.child_process_call import call_in_child_process
from gazeserve.serving.cpu_quota import meter_function
from gazeserve.serving.pursuit_calibration import get_pursuit_history
from gazeserve.serving.runtime import Runtime
from gazeserve.sessions.context import SessionContext
from gazeserve.sessions.store import build_installation_not_found_error
from gazeserve.sessions.updates import SessionUpdates, apply_fitted_calibration, require_same_geometry

MAX_IN_PROCESS_SAMPLES = 600  # a larger fit would hold the GIL long enough for cameras to drop frames
MAX_REFITTED_SESSIONS = 40  # bounds the duration of an installation's update

_fit_executor = ThreadPoolExecutor(1, "fit")  # a single thread, so that fits cannot starve the frame workers


def resolve_session_model(runtime: Runtime, session: Session, requested_model: str | None = None) -> str:
    """Return the id of the session's model version.

    Raises `Conflict` if this server does not have that version, or if `requested_model` names another model.
    """
    model_name = session.model.partition("@")[0]
    if requested_model and requested_model not in (session.model, model_name):
        raise Conflict(
            f"The session uses model {session.model}, not {requested_model}."
            " Create another session and calibrate again."
        )
    try:
        return runtime.resolve_model(session.model)
    except NotFound:
        raise Conflict(
            f"The session's model, {session.model}, is no longer served. Create another session and calibrate again."
        ) from None


async def store_calibration_sample(runtime: Runtime, session: Session, face: Face | None, x: float, y: float) -> int:
    """Store the gaze of `face`, if it has one, labeled with the target `(x, y)`. Return the session's sample count."""
    if face is None or face.gaze is None:
        return await runtime.store.count_samples(session.id)
    sample = build_sample(face.gaze, face.head, face.features, (x, y), time.time(), session.model, session.camera_id)
    return await runtime.store.add_sample(session.id, sample)


async def calibrate_session(runtime: Runtime, session_id: str) -> Calibration:
    """Fit a calibration to the session's samples, store it in the session and return it.

    Raises `InvalidInput`, and changes nothing, if the samples do not support a fit.
    """
    context = await runtime.store.get_and_renew_session(session_id)
    resolve_session_model(runtime, context.session)
    samples = await runtime.store.get_samples(session_id)
    samples = [
        sample
        for sample in samples
        if sample.model == context.session.model and is_same_camera_id(sample.camera_id, context.session.camera_id)
    ]
    previous_fit = None
    if context.calibration:
        previous_fit = PreviousFit(context.calibration, context.session.last_fitted_sample_s or 0)
    calibration = await _fit_samples(samples, context, context.restored_correction, previous_fit)
    last_sample_s = max(sample.time_s for sample in samples)
    await runtime.store.update_session(
        session_id, lambda latest_context: apply_fitted_calibration(latest_context, calibration, context, last_sample_s)
    )
    return calibration


async def refit_for_current_screen(runtime: Runtime, context: SessionContext) -> SessionContext:
    """Carry the calibration over to a corrected screen description, and return the updated context.

    It stays stale if the change implies another physical setup, or if it can be neither refitted nor converted.
    """
    session = context.session
    geometry = context.geometry
    stale_calibration = session.calibration
    if not stale_calibration or stale_calibration.layout == geometry:
        return context
    if not is_same_setup(stale_calibration.layout, geometry):
        return context
    restored = session.restored_correction and convert_correction(session.restored_correction, geometry)
    calibration = convert_correction(stale_calibration, geometry)
    samples = await _get_fitted_samples(runtime, session)
    # Samples that only refined a restored calibration cannot replace it.
    if restored or not session.restored_correction or len(stale_calibration.targets) >= MIN_TARGET_COUNT:
        with suppress(InvalidInput):
            calibration = await _fit_samples(samples, context, restored, PreviousFit(stale_calibration, math.inf))
    if calibration is None:
        return context

    def compute_updates(latest_context: SessionContext) -> SessionUpdates:
        is_unchanged = latest_context.session.calibration == stale_calibration and latest_context.geometry == geometry
        if is_unchanged and latest_context.session.sample_generation == session.sample_generation:
            return {"calibration": calibration, "restored_correction": restored}
        return {}

    return await runtime.store.update_session(session.id, compute_updates)


async def refit_installation_sessions(runtime: Runtime, installation: Installation) -> None:
    """Carry the calibrations of the installation's newest sessions over to its current screen."""
    geometry = installation.screen.geometry
    sessions = await runtime.store.list_installation_sessions(installation.name)
    stale_sessions = [session for session in sessions if session.calibration and session.calibration.layout != geometry]
    stale_sessions.sort(key=lambda session: session.created_s)
    for session in stale_sessions[-MAX_REFITTED_SESSIONS:]:
        with suppress(NotFound):  # the session has ended since it was listed
            await refit_for_current_screen(runtime, SessionContext(session, installation))


async def _get_fitted_samples(runtime: Runtime, session: Session) -> list[CalibrationSample]:
    """Return the stored samples that the calibration was fitted on. Newer ones are unchecked or were rejected."""
    last_sample_s = session.last_fitted_sample_s
    if last_sample_s is None and session.restored_correction:
        return []
    samples = await runtime.store.get_samples(session.id)
    return [sample for sample in samples if last_sample_s is None or sample.time_s <= last_sample_s]


async def _fit_samples(
    samples: list[CalibrationSample],
    context: SessionContext,
    restored: Correction | None,
    previous_fit: PreviousFit | None,
) -> Calibration:
    fit: Callable[..., Calibration] = fit_validated_calibration
    if len(samples) > MAX_IN_PROCESS_SAMPLES:
        fit = partial(call_in_child_process, fit)
    future = _fit_executor.submit(
        meter_function(fit), samples, context.geometry, context.profile, restored, previous_fit
    )
    return await asyncio.wrap_future(future)


async def fit_installation_profile(runtime: Runtime, name: str) -> Profile:
    """Fit and store the profile of installation `name`.

    It uses the newest calibrated sessions that have the same model version as the newest one, and the visitors whom
    this process has calibrated on a moving cue.
    """
    installation = await runtime.store.get_installation(name)
    sessions = await runtime.store.list_installation_sessions(name)
    sessions.sort(key=lambda session: session.created_s, reverse=True)
    calibrated_sessions = [session for session in sessions if SessionContext(session, installation).calibration]
    samples_by_session = []
    if sessions:
        model_id = resolve_session_model(runtime, (calibrated_sessions or sessions)[0])
        selected = [session for session in calibrated_sessions if session.model == model_id][:MAX_PROFILE_SESSIONS]
        samples_by_session = [await _get_fitted_samples(runtime, session) for session in selected]
        history = get_pursuit_history(installation.name, installation.id, installation.screen.geometry, model_id)
        samples_by_session += history.samples_by_visitor
    if not samples_by_session:
        raise InvalidInput(
            f"Installation {name!r} has no calibrated session. Create sessions in it and calibrate them first."
        )
    profile = await asyncio.wrap_future(
        _fit_executor.submit(fit_profile, samples_by_session, installation.screen.geometry)
    )

    def apply_profile(latest_installation: Installation | None) -> Installation:
        if latest_installation is None:
            raise build_installation_not_found_error(name)
        require_same_geometry("profile", profile.layout, latest_installation.screen.geometry)
        return latest_installation.model_copy(update={"profile": profile})

    await runtime.store.put_installation(name, apply_profile)
    return profile
