"""Landmarks and head pose of the primary face of each image, for callers that need no tracking and no gaze."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gazeserve.inference.engine import Engine, ImagePyramid
from gazeserve.pipeline.face_search import FaceSearch, find_faces
from gazeserve.pipeline.head_pose import CameraIntrinsics, FacePose, estimate_pose
from gazeserve.pipeline.virtual_camera import configure_perspective_correction


class PrimaryFace(NamedTuple):
    """The largest face in `image`. `landmarks` has shape (468, 3), in image pixels."""

    image: ImagePyramid
    landmarks: np.ndarray
    pose: FacePose


def locate_primary_faces(
    engine: Engine, images: Sequence[ImagePyramid], fov_deg: float | None = None, crop_invariant: bool = False
) -> list[PrimaryFace | None]:
    """Return the primary face of each image, or None for an image without a face.

    `fov_deg` spans the longer side; None selects a typical webcam's. `crop_invariant` is that of the gaze model's
    manifest. Dark crops are brightened, as in serving, for images with `may_brighten` set. No acceptance check is
    applied: see `gazeserve.pipeline.acceptance`.
    """
    for image in images:
        configure_perspective_correction(image, fov_deg, crop_invariant)
    searches = [FaceSearch(image, crop_invariant=crop_invariant) for image in images]
    find_faces(engine, searches)
    return [_build_primary_face(search, fov_deg) if search.faces else None for search in searches]


def _build_primary_face(search: FaceSearch, fov_deg: float | None) -> PrimaryFace:
    landmarks = search.faces[0].landmarks
    pose = estimate_pose(landmarks, CameraIntrinsics.from_image(search.image, fov_deg))
    return PrimaryFace(search.image, landmarks, pose)
