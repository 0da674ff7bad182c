"""Robust bundle adjustment of a model, and copies of a model with other cameras."""

from collections import Counter
from collections.abc import Set

import numpy as np
import pycolmap

from s3match.sfm.cameras import Calibration, camera_of

LOSS_SCALE = 0.5  # px at the usual size, of the Cauchy loss
LARGEST_ERROR = 2.0  # px at the usual size, of an observation that stays
SMALLEST_ANGLE = 1.0  # degrees between a point's rays
CENTRE_PHOTOS = 8  # that must share a camera before its principal point is refined
TOLERANCE, ITERATIONS = 1e-4, 30  # relative fall of the cost


def adjust(model: pycolmap.Reconstruction, fixed: Set[int], pixel: float) -> None:
    """Refine poses, points and all cameras but the `fixed` ids. Only many photos can tell a principal point."""
    shares = Counter(model.image(image_id).camera_id for image_id in model.reg_image_ids())
    rare = {camera_id for camera_id, count in shares.items() if count < CENTRE_PHOTOS} - fixed
    common = shares.keys() - rare - fixed
    if rare or not common:
        _solve(model, fixed, pixel, centres=False)
    if common:
        _solve(model, fixed | rare, pixel, centres=True)


def _solve(model: pycolmap.Reconstruction, fixed: Set[int], pixel: float, centres: bool) -> None:
    options = pycolmap.BundleAdjustmentOptions(refine_principal_point=centres, print_summary=False)
    options.ceres.mergedict({"loss_function_type": "CAUCHY", "loss_function_scale": LOSS_SCALE * pixel})
    options.ceres.solver_options.mergedict({"function_tolerance": TOLERANCE, "max_num_iterations": ITERATIONS})
    config = pycolmap.BundleAdjustmentConfig()
    for image_id in model.reg_image_ids():
        config.add_image(image_id)
    for camera_id in fixed:
        config.set_constant_cam_intrinsics(camera_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()


def drop_outliers(model: pycolmap.Reconstruction, pixel: float) -> None:
    pycolmap.ObservationManager(model).filter_all_points3D(LARGEST_ERROR * pixel, SMALLEST_ANGLE)
    model.update_point_3d_errors()


def with_cameras(model: pycolmap.Reconstruction, calibration: Calibration) -> pycolmap.Reconstruction:
    """A copy that shares cameras as `calibration` does. Each starts from the median of its photos' old ones."""
    copy, members = pycolmap.Reconstruction(), dict[int, list[int]]()
    for image_id in model.reg_image_ids():
        members.setdefault(calibration.cameras[image_id - 1].camera_id, []).append(image_id)
    for camera_id, image_ids in members.items():
        camera = pycolmap.Camera(calibration.cameras[image_ids[0] - 1].todict())
        if camera_id not in calibration.fixed_ids:
            camera.params = np.median([camera_of(model, image_id).params for image_id in image_ids], axis=0).tolist()
        copy.add_camera_with_trivial_rig(camera)
        for old in map(model.image, image_ids):
            image = pycolmap.Image(name=old.name, points2D=old.points2D, camera_id=camera_id, image_id=old.image_id)
            copy.add_image_with_trivial_frame(image, old.cam_from_world())
    for point_id, point in model.points3D.items():
        copy.add_point3D_with_id(point_id, point)
    return copy


def typical_errors(model: pycolmap.Reconstruction) -> dict[int, float]:
    """The median reprojection error in px, by image id."""
    errors = {}
    for image in map(model.image, model.reg_image_ids()):
        seen = image.get_observation_points2D()
        world = np.reshape([model.point3D(point.point3D_id).xyz for point in seen], (-1, 3))
        projected = np.asarray(camera_of(model, image.image_id).img_from_cam(image.cam_from_world() * world))
        misses = projected - np.reshape([p.xy for p in seen], (-1, 2))
        errors[image.image_id] = float(np.median(np.nan_to_num(np.hypot(*misses.T), nan=1e3))) if seen else np.inf
    return errors
