"""From a scene to models. COLMAP's mapper places the photos from a few good tracks; then all tracks refine them."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp

import numpy as np
import pycolmap
from tqdm import tqdm

from s3match.sfm.adjustment import adjust, drop_outliers, typical_errors, with_cameras
from s3match.sfm.cameras import Calibration, camera_of
from s3match.sfm.database import Geometries, estimate_geometries, write_database
from s3match.sfm.engines import progress_bar, usable_cores
from s3match.sfm.parallax import flat_share, from_one_spot
from s3match.sfm.tracks import Scene

PLACING_MATCHES = 120  # of each pair
LONG_TRACK = 5  # views; longer ones are not preferred, as they crowd into one part of a scene
MAPPER_ERROR = 4.0  # px at the usual size
NARROW_START = 8.0  # degrees between the first pair's rays; the mapper relaxes it to a quarter
MOSTLY_FLAT = 0.5  # the share of flat pairs, over which such a start may be a turn on the spot
FEW_PHOTOS = 5  # so few may settle in a wrong shape, and are cheap to map again
RESTARTS = 5
SAME_FOCAL = 0.03  # relative difference
BETTER_FIT = 0.7  # of the reprojection error
FEWEST_POINTS = 15  # of a photo that stays in a model
WELL_TIED = 100  # points seen in three photos; when each photo has these, points seen in two are left out

Models = list[pycolmap.Reconstruction]


@dataclass(frozen=True)
class Mapper:
    scene: Scene
    kind: str  # incremental or global
    work: Path  # an empty folder
    progress: bool = False

    @property
    def pixel(self) -> float:
        return float(np.median([photo.pixel for photo in self.scene.photos]))

    def run(self, calibration: Calibration, database: Path) -> Models:
        """The models, largest first. Also writes their database, whose cameras are those that mapping confirmed."""
        geometries = estimate_geometries(self.scene, calibration)
        if from_one_spot(geometries, self.scene):
            return []
        models = self._place(calibration, geometries)
        if calibration.guessed:
            models, calibration = self._test_sharing(models, calibration, geometries)
        write_database(database, self.scene, calibration, geometries)
        with progress_bar("Adjusting", len(models), "model", self.progress) as bar:
            for index, model in enumerate(models):
                models[index] = self._complete(model, calibration, database)
                bar.update()
        return sorted((m for m in models if m.num_points3D()), key=lambda model: -model.num_reg_images())

    def _options(self, calibration: Calibration) -> pycolmap.IncrementalPipelineOptions:
        error, fixed = MAPPER_ERROR * self.pixel, calibration.fixed_ids
        options = pycolmap.IncrementalPipelineOptions(
            random_seed=0,
            num_threads=usable_cores(),
            extract_colors=False,
            ignore_watermarks=True,
            min_model_size=2,
            constant_cameras=fixed,
            # The last adjustment gives the accuracy, so those on the way are brief.
            ba_local_max_refinements=1,
            ba_local_max_num_iterations=10,
            ba_local_function_tolerance=1e-3,
            ba_global_max_refinements=2,
            ba_global_max_num_iterations=25,
            ba_global_function_tolerance=1e-3,
            ba_global_frames_ratio=1.4,
            ba_global_points_ratio=1.4,
        )
        options.mapper.mergedict(
            {"init_max_error": error, "filter_max_reproj_error": error, "abs_pose_max_error": 3 * error}
        )
        options.triangulation.mergedict(
            {"merge_max_reproj_error": error, "complete_max_reproj_error": error, "ignore_two_view_tracks": False}
        )
        return options

    def _place(self, calibration: Calibration, geometries: Geometries) -> Models:
        """A few photos, or any of which no third was placed, are mapped again from a pair with less parallax, or with
        one camera behind the other. Distortion is then left to the last adjustment, as such a pair would explain its
        parallax by it."""
        options, photos = self._options(calibration), len(self.scene.photos)
        tries = [self._map(calibration, geometries, options)]
        started = _merit(tries[0])[0] >= min(3, photos)
        if self.kind == "incremental" and (photos <= FEW_PHOTOS if started else flat_share(geometries) <= MOSTLY_FLAT):
            options.ba_refine_extra_params = False
            options.mapper.mergedict({"init_min_tri_angle": NARROW_START, "init_max_forward_motion": 1.0})
            for seed in range(RESTARTS if photos <= FEW_PHOTOS else 1):
                options.random_seed = seed
                tries.append(self._map(calibration, geometries, options))
        return max(tries, key=lambda models: (*_merit(models), -_mean_error(models)))

    def _map(
        self, calibration: Calibration, geometries: Geometries, options: pycolmap.IncrementalPipelineOptions
    ) -> Models:
        folder = Path(mkdtemp(dir=self.work))
        database = folder / "placing.db"
        write_database(database, _thinned(self.scene), calibration, geometries)
        with progress_bar("Mapping", len(self.scene.photos), "image", self.progress) as bar:
            if self.kind == "global":
                models = _map_globally(database, calibration)
            else:
                models = pycolmap.incremental_mapping(
                    database, folder, folder, options, "", lambda: _show(bar, 2), lambda: _show(bar)
                )
            bar.update(len(self.scene.photos) - bar.n)
        kept, placed = [], set[int]()
        for model in models.values():
            _drop_unsound(model, options)
        for model in sorted(models.values(), key=lambda model: (-model.num_reg_images(), -model.num_points3D())):
            if len(set(model.reg_image_ids()) - placed) >= 2:  # others only repeat a part of a larger one
                placed.update(model.reg_image_ids())
                kept.append(with_cameras(model, calibration))
        return kept

    def _test_sharing(
        self, models: Models, calibration: Calibration, geometries: Geometries
    ) -> tuple[Models, Calibration]:
        """Where the guessed cameras fit badly or leave photos out, map again without them, and share what agrees."""
        separate = calibration.split({index: index for index in calibration.guessed})
        placed = {image_id - 1 for model in models for image_id in model.reg_image_ids()}
        misfit = self._has_misfit(models, calibration, separate)
        if not (misfit or (calibration.guessed - placed) & {index for pair in self.scene.matches for index in pair}):
            return models, calibration
        others = self._place(separate, geometries)
        if _merit(others) < _merit(models) or (_merit(others) == _merit(models) and not misfit):
            return models, calibration
        calibration = calibration.split(_focal_groups(others, calibration))
        others = [with_cameras(model, calibration) for model in others]
        for model in others:
            adjust(model, calibration.fixed_ids, self.pixel)
        return others, calibration

    def _has_misfit(self, models: Models, calibration: Calibration, separate: Calibration) -> bool:
        """Whether some photo fits far better with a focal length of its own."""
        for model in models:
            adjust(model, calibration.fixed_ids, self.pixel)
            free = with_cameras(model, separate)
            adjust(free, separate.fixed_ids, self.pixel)
            before, after = typical_errors(model), typical_errors(free)
            for image_id in before:
                zoom = _focal(free, image_id) / _focal(model, image_id)
                if abs(zoom - 1) > SAME_FOCAL and after[image_id] < BETTER_FIT * before[image_id]:
                    return True
        return False

    def _complete(
        self, model: pycolmap.Reconstruction, calibration: Calibration, database: Path
    ) -> pycolmap.Reconstruction:
        options = self._options(calibration)
        options.mergedict({"ba_global_max_refinements": 1, "ba_global_max_num_iterations": 1})
        ties = Counter(
            seen.image_id for p in model.points3D.values() if p.track.length() > 2 for seen in p.track.elements
        )
        options.triangulation.ignore_two_view_tracks = min(ties[i] for i in model.reg_image_ids()) >= WELL_TIED
        model = pycolmap.triangulate_points(model, database, self.work, mkdtemp(dir=self.work), options=options)
        adjust(model, calibration.fixed_ids, self.pixel)
        drop_outliers(model, self.pixel)
        _drop_unsound(model, options)
        return model


def _show(bar: tqdm, images: int = 1) -> None:
    """The mapper may place a photo several times over."""
    bar.update(min(images, bar.total - bar.n))


def _drop_unsound(model: pycolmap.Reconstruction, limits: pycolmap.IncrementalPipelineOptions) -> None:
    """The mapper keeps photos that it placed from wrong matches, even with no points or a negative focal length."""
    for image in map(model.image, model.reg_image_ids()):
        bounds = limits.min_focal_length_ratio, limits.max_focal_length_ratio, limits.max_extra_param
        if image.num_points3D < FEWEST_POINTS or camera_of(model, image.image_id).has_bogus_params(*bounds):
            model.deregister_frame(image.frame_id)


def _thinned(scene: Scene) -> Scene:
    """With the matches of a few long tracks for each pair."""
    lengths = np.bincount(np.concatenate(scene.tracks))
    priority = lengths.clip(max=LONG_TRACK) + 2 * np.random.default_rng(0).random(len(lengths))
    chosen = np.zeros(len(lengths), bool)
    matched = {(a, b): scene.tracks[a][matches[:, 0]] for (a, b), matches in scene.matches.items()}
    for tracks in sorted(matched.values(), key=len):
        best = np.argsort(-priority[tracks])[:PLACING_MATCHES]
        chosen[tracks[best]] = True
    kept = {pair: chosen[tracks] for pair, tracks in matched.items()}
    return replace(scene, matches={pair: matches[kept[pair]] for pair, matches in scene.matches.items()})


def _map_globally(database: Path, calibration: Calibration) -> dict[int, pycolmap.Reconstruction]:
    options = pycolmap.GlobalPipelineOptions(random_seed=0, num_threads=usable_cores(), ignore_watermarks=True)
    if len(calibration.known) == len(calibration.cameras):
        options.mapper.bundle_adjustment.mergedict({"refine_focal_length": False, "refine_extra_params": False})
    pycolmap.calibrate_view_graph(database, pycolmap.ViewGraphCalibrationOptions(random_seed=0))
    return pycolmap.global_mapping(database, database.parent, database.parent, options)


def _focal(model: pycolmap.Reconstruction, image_id: int) -> float:
    return camera_of(model, image_id).mean_focal_length()


def _merit(models: Models) -> tuple[int, int]:
    """The photos in the largest model, and in all of them."""
    return max((m.num_reg_images() for m in models), default=0), len({i for m in models for i in m.reg_image_ids()})


def _mean_error(models: Models) -> float:
    return fmean([error for model in models for error in typical_errors(model).values()] or [0])


def _focal_groups(models: Models, calibration: Calibration) -> dict[int, int]:
    """For each guessed photo, the one that stands for those whose own focal lengths agree with its."""
    groups = {index: index for index in calibration.guessed}
    for model in models:
        left = np.array([i - 1 for i in model.reg_image_ids() if i - 1 in groups], int)
        focals = np.log([_focal(model, index + 1) for index in left])
        while len(left):
            near = abs(focals[:, None] - focals) < SAME_FOCAL
            centre = near.sum(1).argmax()
            # A few equal focal lengths among many others are chance.
            if near[centre].sum() < max(3, len(groups) / 5):
                break
            groups |= dict.fromkeys(left[near[centre]].tolist(), int(left[centre]))
            left, focals = left[~near[centre]], focals[~near[centre]]
    return groups
