"""Calibrates a stream's visitors on a moving cue, and refits the installation's profile from those who followed it."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from pydantic import ValidationError

from gazeserve.calibration.fitting import MAX_PROFILE_SESSIONS, fit_profile
from gazeserve.calibration.pursuit import compute_points_mm, is_cue_followed
from gazeserve.calibration.pursuit_fitting import fit_pursuit_correction
from gazeserve.calibration.samples import build_sample
from gazeserve.errors import GazeserveError
from gazeserve.eye_movements.fixations import Point2D
from gazeserve.schemas.calibration import CalibrationSample, Correction, Profile
from gazeserve.schemas.records import Installation
from gazeserve.schemas.screen import ScreenGeometry
from gazeserve.sessions.context import SessionContext
from gazeserve.sessions.store import SessionStore, build_installation_not_found_error
from gazeserve.tracking.stream_clock import FrameTiming
from gazeserve.tracking.visit import CalibratedEvent, Visit
from gazeserve.tracking.visit_manager import VisitManager, VisitorEvents

PROFILE_REFIT_VISITOR_COUNT = 5
MAX_CACHED_INSTALLATIONS = 64
PROFILE_SAMPLES_PER_VISITOR = 30


class PursuitHistory:
    """The samples of the newest visitors who followed a cue, at one installation and in one process."""

    def __init__(self) -> None:
        self.samples_by_visitor: deque[list[CalibrationSample]] = deque(maxlen=MAX_PROFILE_SESSIONS)
        self.refit_task: asyncio.Task[None] | None = None
        self._visitor_count = 0

    def add_visitor(self, samples: list[CalibrationSample], store: SessionStore, installation: Installation) -> None:
        """Keep one visitor's `samples`, and periodically start a refit of the profile in the background."""
        self.samples_by_visitor.append(samples[:: max(len(samples) // PROFILE_SAMPLES_PER_VISITOR, 1)])
        self._visitor_count += 1
        if self._visitor_count % PROFILE_REFIT_VISITOR_COUNT == 0 and (not self.refit_task or self.refit_task.done()):
            self.refit_task = asyncio.create_task(_refit_profile(store, installation, list(self.samples_by_visitor)))


@lru_cache(maxsize=MAX_CACHED_INSTALLATIONS)
def get_pursuit_history(name: str, installation_id: str, geometry: ScreenGeometry, model_id: str) -> PursuitHistory:
    """Return the history for these arguments. Samples of another geometry or model cannot share a fit."""
    return PursuitHistory()


async def update_pursuits(
    visit_manager: VisitManager,
    context: SessionContext,
    timing: FrameTiming,
    cue: Point2D | None,
    profile_store: SessionStore | None,
) -> VisitorEvents:
    """Label each visitor's gaze with the frame's `cue`, and calibrate those who have followed it.

    With `profile_store`, their samples also go toward the installation's profile.
    """
    events: VisitorEvents = []
    time_s = timing.time_ms / 1000
    for track, visit in visit_manager.visits.items():
        sample = None
        if cue and track.motion.is_visible and track.face and track.face.gaze and not timing.frozen:
            # A few seconds of one path cannot support a feature correction.
            sample = build_sample(track.face.gaze, track.face.head, None, cue, time_s, context.session.model)
        window = visit.pursuit_window.update(time_s, sample)
        if not (window and (correction := await asyncio.to_thread(_fit_followed_window, visit, window, context))):
            continue
        if visit.pursuit_correction is None:
            events.append((track.track_id, CalibratedEvent()))
            if profile_store and (installation := context.installation):
                history = get_pursuit_history(installation.name, installation.id, context.geometry, correction.model)
                history.add_visitor(window, profile_store, installation)
        visit.pursuit_correction = correction
    return events


def _fit_followed_window(visit: Visit, window: list[CalibrationSample], context: SessionContext) -> Correction | None:
    if is_cue_followed(window, context.geometry, context.profile):
        with suppress(ValidationError):  # parameters out of range
            samples = visit.pursuit_window.add_followed_window(window)
            return fit_pursuit_correction(samples, context.geometry, context.profile)
    return None


async def _refit_profile(
    store: SessionStore, installation: Installation, samples_by_visitor: list[list[CalibrationSample]]
) -> None:
    """Fit a profile and store it if it is an improvement. After a failure, the next refit tries again."""
    samples = [sample for visitor_samples in samples_by_visitor for sample in visitor_samples]

    def apply_profile(latest_installation: Installation | None) -> Installation:
        if latest_installation is None or latest_installation.id != installation.id:
            raise build_installation_not_found_error(installation.name)
        is_current = latest_installation.screen.geometry == profile.layout
        if is_current and _is_improvement(profile, latest_installation.valid_profile, samples):
            return latest_installation.model_copy(update={"profile": profile})
        return latest_installation

    with suppress(GazeserveError):
        profile = await asyncio.to_thread(fit_profile, samples_by_visitor, installation.screen.geometry)
        await store.put_installation(installation.name, apply_profile)


def _is_improvement(profile: Profile, current: Profile | None, samples: Sequence[CalibrationSample]) -> bool:
    """Return whether `profile` rests on as many people as `current`, and has the lower error on unseen visitors."""
    if current and (current.model != profile.model or profile.sessions < min(current.sessions, MAX_PROFILE_SESSIONS)):
        return False
    points_mm, targets_mm = compute_points_mm(samples, profile.layout, current)
    current_error_mm = float(np.linalg.norm(points_mm - targets_mm, axis=1).mean())
    return profile.error_mm is not None and profile.error_mm < current_error_mm
