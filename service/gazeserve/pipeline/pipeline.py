"""The pipeline that every interface uses: decode, find faces, estimate head pose, predict gaze."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from gazeserve.errors import GazeserveError, ModelUnavailable
from gazeserve.geometry import compute_fov_deg
from gazeserve.inference.engine import CropTransform, DeviceOutOfMemory, Engine, ImagePyramid, ImageSource
from gazeserve.models.face_models import SERVED_FACE_MODELS
from gazeserve.models.registry import BUILTIN_MODELS_DIR, ModelEntry, ModelRegistry
from gazeserve.pipeline.acceptance import (
    classify_eye_state,
    has_covered_eye,
    has_sufficient_resolution,
    is_inside_frame,
    is_upside_down,
)
from gazeserve.pipeline.cropped_frames import position_crop
from gazeserve.pipeline.decode_size import predict_decoded_side_px
from gazeserve.pipeline.enhancement import apply_gain, enhance_crops, enhance_image
from gazeserve.pipeline.exposure import is_black, run_face_network, sample_intensities
from gazeserve.pipeline.eye_patches import EyePatches, crop_eye_patches
from gazeserve.pipeline.face_search import (
    FaceLandmarks,
    FaceSearch,
    StageObserver,
    find_faces,
    measure_stage,
)
from gazeserve.pipeline.gaze_estimation import GazePrediction, predict_gaze
from gazeserve.pipeline.head_pose import CameraIntrinsics, FacePose, estimate_pose
from gazeserve.pipeline.landmark_reuse import reuse_landmarks, update_keyframes
from gazeserve.pipeline.landmarks import LANDMARK_COUNT
from gazeserve.pipeline.quality_hints import EyeLighting, get_face_hints
from gazeserve.pipeline.types import Face, FaceRoi, Frame, FrameResult, LandmarkKeyframe
from gazeserve.pipeline.virtual_camera import configure_perspective_correction
from gazeserve.schemas.face import BoundingBox, FrameStatus, Gaze, Hint


@dataclass(slots=True)
class _FaceState:
    """The intermediate results for one face. `prediction` stays None if its resolution is insufficient."""

    frame: Frame
    image: ImagePyramid
    mesh: FaceLandmarks
    pose: FacePose
    prediction: GazePrediction | None = None


class Pipeline:
    """Converts batches of frames to gaze results. It is stateless, and therefore thread-safe."""

    def __init__(self, engine: Engine, registry: ModelRegistry, observe: StageObserver | None = None) -> None:
        self._engine = engine
        self._registry = registry
        self._observe = observe
        *_, self._visibility_model = (
            entry for entry in registry.models if entry.directory.is_relative_to(BUILTIN_MODELS_DIR)
        )

    def warm_up(self) -> None:
        """Run each network and crop format once. Raise `ModelUnavailable` for a non-finite output."""
        image = self._engine.load(np.full((480, 640, 3), 128, np.uint8))
        transforms = [CropTransform(image, np.eye(2, 3))]
        outputs = {model.name: run_face_network(self._engine, model, transforms) for model in SERVED_FACE_MODELS}
        sample_intensities(self._engine, [image])
        crop_eye_patches(self._engine, [image], [[FaceRoi(0.5, 0.5, 0.5, 0)]])()
        landmarks = np.random.default_rng(0).uniform(0, 480, (LANDMARK_COUNT, 3))
        pose = estimate_pose(landmarks, CameraIntrinsics(500, 320, 240))
        for entry in self._registry.models:
            [prediction] = predict_gaze(self._engine, entry, self._visibility_model, [(image, pose)])
            outputs[entry.id] = [prediction.features]
        dark_pixels = np.full((48, 64, 3), 20, np.uint8)
        enhance_image(self._engine, self._registry, dark_pixels, "gamma")
        if self._registry.enhancers:
            apply_gain(self._engine, self._registry, dark_pixels, "gan", 4.0)
        for network, arrays in outputs.items():
            if not all(np.isfinite(array).all() for array in arrays):
                raise ModelUnavailable(
                    f"Expected finite outputs from network {network!r} on device {self._engine.name!r}, "
                    "got NaN or infinity."
                )

    def run(self, frames: Sequence[Frame]) -> list[FrameResult | GazeserveError]:
        """Return one result per frame, in order. An invalid frame gets its error and does not affect the others.

        A batch that exhausts the device's memory is retried at half the size.
        """
        results: dict[int, FrameResult | GazeserveError] = {}
        indices_by_model: dict[str, list[int]] = defaultdict(list)
        for index, frame in enumerate(frames):
            indices_by_model[frame.model].append(index)
        for model_spec, indices in indices_by_model.items():
            results.update(zip(indices, self._run_model(model_spec, [frames[index] for index in indices]), strict=True))
        return [results[index] for index in range(len(frames))]

    def _run_model(self, model_spec: str, frames: list[Frame]) -> list[FrameResult | GazeserveError]:
        """Return the results for `frames`, which all use the model `model_spec`."""
        try:
            model = self._registry.resolve_model(model_spec)
        except GazeserveError as error:
            return [error] * len(frames)
        results: list[FrameResult | GazeserveError] = []
        batch_limit = len(frames)
        while batch := frames[len(results) : len(results) + min(batch_limit, self._engine.max_batch_size)]:
            try:
                results += self._run_batch(model, batch)
            except DeviceOutOfMemory as error:
                batch_limit = max(len(batch) // 2, 1)
                if len(batch) == 1:
                    # Copy the error, because the traceback of the raised one keeps the batch's memory allocated.
                    results.append(DeviceOutOfMemory(*error.args))
        return results

    def _run_batch(self, model: ModelEntry, frames: list[Frame]) -> list[FrameResult | GazeserveError]:
        """Return the results for the prefix of `frames` that the engine loads in one call."""
        crop_invariant = model.manifest.crop_invariant
        with measure_stage(self._observe, "decode"):
            sources = [
                ImageSource(frame.image, frame.rotation_deg, frame.mirrored, predict_decoded_side_px(frame))
                for frame in frames
            ]
            images = list(map(position_crop, frames, self._engine.load_batch(sources)))
        decoded_frames = []
        searches = []
        for frame, image in zip(frames, images, strict=False):
            if isinstance(image, ImagePyramid):
                image.may_brighten = frame.enhance != "off"
                decoded_frames.append(frame)
                configure_perspective_correction(image, frame.fov_deg, crop_invariant)
                searches.append(_build_search(frame, image, crop_invariant))
        results = iter(self._analyze_frames(model, decoded_frames, searches))
        return [next(results) if isinstance(image, ImagePyramid) else image for image in images]

    def _analyze_frames(self, model: ModelEntry, frames: list[Frame], searches: list[FaceSearch]) -> list[FrameResult]:
        images = [search.image for search in searches]
        read_eye_patches = crop_eye_patches(self._engine, images, [frame.eye_patch_rois for frame in frames])
        # Reading waits for the device, which only a comparison with a keyframe needs this early.
        eye_patches = read_eye_patches() if any(frame.keyframes for frame in frames) else []
        reused_keyframes = [
            reuse_landmarks(searches[index], frame.keyframes, eye_patches[index]) if frame.keyframes else []
            for index, frame in enumerate(frames)
        ]
        find_faces(self._engine, searches, self._observe)
        with measure_stage(self._observe, "gaze"):
            states_by_frame = [
                [state for mesh in search.faces if (state := _build_state(frame, search.image, mesh))]
                for frame, search in zip(frames, searches, strict=True)
            ]
            self._predict_gazes(model, [state for states in states_by_frame for state in states])
        sample_intensities(self._engine, [search.image for search in searches if not search.faces])
        eye_patches = eye_patches or read_eye_patches()
        keyframes = map(update_keyframes, searches, reused_keyframes, eye_patches)
        return list(map(_build_frame_result, searches, states_by_frame, eye_patches, keyframes))

    def _predict_gazes(self, model: ModelEntry, states: list[_FaceState]) -> None:
        """Set the `prediction` of each face with sufficient resolution, batching by enhancement."""
        groups: dict[bool, list[_FaceState]] = defaultdict(list)
        for state in states:
            if has_sufficient_resolution(state.pose):
                groups[state.frame.enhance == "on"].append(state)
        for use_gan, group in groups.items():
            enhancer = partial(enhance_crops, self._engine, self._registry) if use_gan else None
            for batch in batched(group, self._engine.max_batch_size):
                faces = [(state.image, state.pose) for state in batch]
                predictions = predict_gaze(self._engine, model, self._visibility_model, faces, enhancer)
                for state, prediction in zip(batch, predictions, strict=True):
                    state.prediction = prediction


def _build_search(frame: Frame, image: ImagePyramid, crop_invariant: bool) -> FaceSearch:
    # Tracked landmarks differ slightly from detected ones, which only a crop-invariant model tolerates.
    full_detection = frame.full_detection or (not crop_invariant and bool(frame.tracked_rois))
    return FaceSearch(
        image,
        frame.max_faces,
        frame.tracked_rois,
        full_detection,
        frame.detection_level,
        frame.for_calibration,
        crop_invariant,
    )


def _build_state(frame: Frame, image: ImagePyramid, mesh: FaceLandmarks) -> _FaceState | None:
    """Estimate the pose of a face. Return None if it has an eye outside the frame."""
    pose = estimate_pose(mesh.landmarks, CameraIntrinsics.from_image(image, frame.fov_deg))
    return _FaceState(frame, image, mesh, pose) if is_inside_frame(image, pose) else None


def _build_frame_result(
    search: FaceSearch,
    states: list[_FaceState],
    eye_patches: EyePatches,
    keyframes: tuple[LandmarkKeyframe, ...],
) -> FrameResult:
    image = search.image
    faces = tuple(_build_face(state, state.frame.for_calibration and state is states[0]) for state in states)
    status: FrameStatus = "no_face"
    hints: tuple[Hint, ...] = ()
    enhanced = False
    if faces:
        status = faces[0].status
        hints = faces[0].hints
        enhanced = image.brightened or any(state.prediction and state.prediction.enhanced for state in states)
    elif search.faces:
        hints = ("off_centre",)
    elif is_black(image):
        status = "too_dark"
        hints = ("too_dark",)
    size_px = (image.width_px, image.height_px)
    always_detects = not search.crop_invariant
    return FrameResult(
        status, faces, *size_px, hints, enhanced, eye_patches, image.min_step_px, always_detects, keyframes
    )


def _build_face(state: _FaceState, accepts_one_eye: bool) -> Face:
    mesh = state.mesh
    prediction = state.prediction
    left, top, right, bottom = map(round, mesh.bounds_px)
    x_px = state.image.width_px - right if state.frame.mirrored else left
    box = BoundingBox(x_px, top, right - left, bottom - top)
    lighting = prediction.lighting if prediction else EyeLighting()
    hints = get_face_hints(state.image, box, state.pose.mm_per_px, lighting)
    status: FrameStatus = "too_far"
    if prediction:
        status = classify_eye_state(lighting, prediction.visibility, prediction.closed_probability)
        if status == "ok" and has_covered_eye(prediction.visibility) and not accepts_one_eye:
            status = "eyes_hidden"
        if status == "eyes_hidden" and prediction.visibility.is_blurred:
            hints.append("blur")
    if is_upside_down(state.pose):
        hints.append("upside_down")
        status = "eyes_hidden"
    gaze = _build_gaze(state, prediction) if prediction and status == "ok" else None
    features = prediction.features if prediction and status in ("ok", "eyes_closed") else None
    return Face(status, box, state.pose.head, mesh.roi, gaze, tuple(hints), features, mesh.detected)


def _build_gaze(state: _FaceState, prediction: GazePrediction) -> Gaze:
    x_mm, y_mm, z_mm = state.pose.origin_mm.tolist()
    (right_lid_mm, _, right_corners_mm, _, _), (left_lid_mm, _, left_corners_mm, _, _) = state.pose.lids_mm.tolist()
    return Gaze(
        (x_mm, y_mm, z_mm),
        *prediction.angles_deg,
        prediction.uncertainty_deg,
        compute_fov_deg(state.image.width_px, state.image.height_px, state.frame.fov_deg),
        prediction.personal_deg,
        ((right_lid_mm + left_lid_mm) / 2, (right_corners_mm + left_corners_mm) / 2),
        frame_aspect_ratio=state.image.width_px / state.image.height_px,
    )
