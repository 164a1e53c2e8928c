"""Builds the inputs that a gaze model's manifest declares, runs the model, and decodes its outputs to gaze angles."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gazeserve.geometry import Vector, angles_to_unit_vector, compute_look_at_rotation, direction_to_angles
from gazeserve.inference.engine import CropTransform, Engine, ImagePyramid
from gazeserve.models.manifest import CropInput, InputSpec, OutputKind
from gazeserve.models.registry import ModelEntry
from gazeserve.pipeline.bounding_boxes import compute_boxes
from gazeserve.pipeline.head_pose import FacePose
from gazeserve.pipeline.quality_hints import EyeLighting, EyeVisibility, classify_eye_lighting

CropEnhancer = Callable[[np.ndarray], np.ndarray]
"""Preprocesses a batch of eye crops before the gaze model runs."""

PosedFace = tuple[ImagePyramid, FacePose]

_FEATURE_EXTRACTORS: dict[str, Callable[[ImagePyramid, FacePose], Any]] = {
    "head": lambda _, pose: pose.normalized_head_deg,
    "lids": lambda _, pose: pose.lids_mm,
    "boxes": compute_boxes,
}


class GazeModelOutputs(NamedTuple):
    """The undecoded outputs of a gaze model, with one row per face."""

    outputs: np.ndarray
    """(N, 2), of the manifest's output kind. See `decode_gaze_output`."""
    personal_outputs: np.ndarray
    """(N, 2): the outputs for a calibrated subject. Equal to `outputs` if the model has none."""
    uncertainty_deg: np.ndarray
    closed_probability: np.ndarray
    features: np.ndarray
    lighting: list[EyeLighting]
    """Measured on the eye crops before enhancement."""
    enhanced: list[bool]
    visibility: list[EyeVisibility]
    """Empty if the model has no such output."""


class GazePrediction(NamedTuple):
    """The decoded prediction for one face. Angles are `(yaw, pitch)`, as `Gaze` defines them."""

    angles_deg: tuple[float, float]
    personal_deg: tuple[float, float]
    uncertainty_deg: float
    closed_probability: float
    features: np.ndarray
    lighting: EyeLighting
    enhanced: bool
    visibility: EyeVisibility


def build_model_inputs(engine: Engine, inputs: Sequence[InputSpec], faces: Sequence[PosedFace]) -> list[Any]:
    """Return one batch per input spec: uint8 crops on the engine's device, or a float32 array.

    Serving and training both use this function, so their preprocessing is identical.
    """
    batches = []
    for spec in inputs:
        if isinstance(spec, CropInput):
            transforms = [
                CropTransform(image, pose.compute_crop_matrix(spec, math.isfinite(image.focal_px)))
                for image, pose in faces
            ]
            batches.append(engine.crop(transforms, spec.width_px, spec.height_px, "repeat", spec.channels == 1))
        else:
            extract_features = _FEATURE_EXTRACTORS[spec.kind]
            batches.append(np.array([extract_features(image, pose) for image, pose in faces], np.float32))
    return batches


def run_gaze_model(
    engine: Engine, model: ModelEntry, faces: Sequence[PosedFace], enhance_crops: CropEnhancer | None = None
) -> GazeModelOutputs:
    """Run `model` on one batch of faces, and classify the lighting of their eye crops."""
    specs = model.manifest.inputs
    inputs = build_model_inputs(engine, specs, faces)
    eye_downloads = {
        index: engine.start_download(inputs[index]) for index, spec in enumerate(specs) if spec.kind.endswith("_eye")
    }
    enhanced = np.zeros(len(faces), bool)
    if enhance_crops:
        for index, read_crops in eye_downloads.items():
            original_crops = read_crops()
            inputs[index] = enhance_crops(original_crops)
            enhanced |= (inputs[index] != original_crops).any((1, 2, 3))
    outputs, uncertainty_deg, closed_probability, features, *optional_outputs = engine.run(model.id, *inputs)
    lighting = classify_eye_lighting([read_crops() for read_crops in eye_downloads.values()], len(faces))
    personal_outputs = optional_outputs[0] if optional_outputs else outputs
    visibility = list(map(EyeVisibility._make, optional_outputs[1].tolist())) if len(optional_outputs) > 1 else []
    return GazeModelOutputs(
        outputs,
        personal_outputs,
        uncertainty_deg,
        closed_probability,
        features,
        lighting,
        enhanced.tolist(),
        visibility,
    )


def decode_gaze_output(
    output_kind: OutputKind,
    output: Sequence[float] | np.ndarray,
    origin_mm: np.ndarray,
    normalization_rotation: np.ndarray,
) -> Vector:
    """Convert one model output to a gaze direction in the coordinates of the virtual camera that faces the subject.

    An `angles` output is `(yaw_deg, pitch_deg)` in normalized crop coordinates, and gives a unit vector. Any other
    is a point on the camera plane, in mm to the viewer's right and down, and gives the vector from `origin_mm` to it.
    """
    horizontal, vertical = output
    if output_kind == "angles":
        cos, sin, _ = normalization_rotation[0].tolist()
        x, y, z = angles_to_unit_vector(horizontal, vertical)
        return cos * x - sin * y, sin * x + cos * y, z
    target_mm = np.array([-horizontal, vertical, 0], float)
    x, y, z = (compute_look_at_rotation(origin_mm) @ (target_mm - origin_mm)).tolist()
    return x, y, z


def predict_gaze(
    engine: Engine,
    model: ModelEntry,
    visibility_model: ModelEntry,
    faces: Sequence[PosedFace],
    enhance_crops: CropEnhancer | None = None,
) -> list[GazePrediction]:
    """Run `model` on one batch of faces, and return one decoded prediction per face.

    `visibility_model` also runs if `model` has no visibility output.
    """
    batch = run_gaze_model(engine, model, faces, enhance_crops)
    visibility = batch.visibility or run_gaze_model(engine, visibility_model, faces).visibility
    outputs = batch.outputs.tolist()
    personal_outputs = batch.personal_outputs.tolist()
    uncertainties_deg = batch.uncertainty_deg.tolist()
    closed_probabilities = batch.closed_probability.tolist()
    predictions = []
    for index, (image, pose) in enumerate(faces):
        lighting = batch.lighting[index]
        if visibility[index].is_hidden and image.may_brighten and not image.brightened:
            lighting = lighting._replace(dim=False, black=False)  # In a well-lit face, dark eye crops show dark lenses.
        output = outputs[index]
        direction = decode_gaze_output(model.manifest.output, output, pose.origin_mm, pose.normalization_rotation)
        # The personal offset is small, so a 2D rotation suffices to undo the roll normalization.
        offset_x = personal_outputs[index][0] - output[0]
        offset_y = personal_outputs[index][1] - output[1]
        cos, sin, _ = pose.normalization_rotation[0].tolist()
        personal_deg = (cos * offset_x - sin * offset_y, sin * offset_x + cos * offset_y)
        predictions.append(
            GazePrediction(
                direction_to_angles(direction),
                personal_deg,
                uncertainties_deg[index],
                closed_probabilities[index],
                batch.features[index],
                lighting,
                batch.enhanced[index],
                visibility[index],
            )
        )
    return predictions
