"""A rendered room with known cameras, which the other reconstruction tests share."""

import os
import subprocess
from functools import cache

import cv2
import numpy as np
from PIL import Image

from eval.workloads import texture

SIZE, FOCAL, TEXELS = (400, 300), 380.0, 512
K = np.array([[FOCAL, 0, 199.5], [0, FOCAL, 149.5], [0, 0, 1]])
QUICK = {"max_keypoints": 512, "max_size": 400}
FLAGS = ["--max-keypoints", "512", "--max-size", "400", "--quiet"]
# A corner and two edges of each wall: two that meet at the back, and a floor.
WALLS = np.array(
    [
        [[0, -4, 7], [-6, 0, -4], [0, 7, 0]],
        [[0, -4, 7], [6, 0, -4], [0, 7, 0]],
        [[-6, 1.2, 8], [12, 0, 0], [0, 0, -8]],
    ]
)
STORING = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # Pillow's transposition that each EXIF orientation undoes


def pose(view):
    """World to camera, on an arc around the back of the room."""
    angle = 0.13 * (view - 2.5)
    centre = np.array([5 * np.sin(angle), -0.8 + 0.5 * (view % 2), 5.5 - 5 * np.cos(angle)])
    ahead = np.array([0.4 * np.sin(3 * view), 0.3 * np.cos(2 * view), 5.5]) - centre
    right = np.cross([0.05 * np.cos(view), 1, 0], ahead)
    turn = np.array([axis / np.linalg.norm(axis) for axis in (right, np.cross(ahead, right), ahead)])
    return np.block([[turn, -turn @ centre[:, None]], [np.eye(4)[3]]])


@cache
def wallpaper(seed):
    return texture((TEXELS, TEXELS), seed)


@cache
def render(view, room=0, zoom=1.0):
    """RGB pixels, and the world point (H, W, 3) that each shows. It is drawn at twice the size, against aliasing."""
    to_world, (width, height) = np.linalg.inv(pose(view)), SIZE
    y, x = np.mgrid[: 2 * height, : 2 * width] / 2 - 0.25
    rays = np.dstack([(x - K[0, 2]) / (FOCAL * zoom), (y - K[1, 2]) / (FOCAL * zoom), np.ones_like(x)])
    rays = rays @ to_world[:3, :3].T
    image, depth = np.zeros((*x.shape, 3), np.uint8), np.full(x.shape, 100.0)
    for wall, (corner, across, down) in enumerate(WALLS):
        hit = rays @ np.linalg.inv(np.column_stack([across, down, corner - to_world[:3, 3]])).T
        place, distance = (hit[..., :2] / hit[..., 2:]).astype(np.float32), 1 / hit[..., 2]
        seen = ((place >= 0) & (place <= 1)).all(2) & (distance > 0) & (distance < depth)
        colours = cv2.remap(wallpaper(3 * room + wall), place * (TEXELS - 1), None, cv2.INTER_LINEAR)
        image, depth = np.where(seen[..., None], colours, image), np.where(seen, distance, depth)
    return tuple(
        cv2.resize(a, SIZE, interpolation=cv2.INTER_AREA) for a in (image, to_world[:3, 3] + rays * depth[..., None])
    )


def save(path, view, room=0, zoom=1.0, orientation=1, scale=1.0):
    image = Image.fromarray(render(view, room, zoom)[0])
    image = image.resize([round(scale * side) for side in SIZE], Image.Resampling.BICUBIC)
    exif = Image.Exif()
    if orientation != 1:
        image, exif[0x0112] = image.transpose(STORING[orientation]), orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=95, exif=exif)


def save_room(folder, views=range(5), room=0):
    for view in views:
        save(folder / f"{view}.jpg", view, room)
    return folder


def transfer(points, view_a, view_b):
    """Where pixels (N, 2) of one view truly are in another."""
    world = cv2.remap(render(view_a)[1].astype(np.float32), np.float32(points)[None], None, cv2.INTER_LINEAR)[0]
    seen = (world @ pose(view_b)[:3, :3].T + pose(view_b)[:3, 3]) @ K.T
    return seen[:, :2] / seen[:, 2:]


def colmap(command, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(["colmap", command, *flags], check=True, env=os.environ | {"QT_QPA_PLATFORM": "offscreen"})


def test_the_rendered_room_agrees_with_its_cameras():
    points = np.random.default_rng(0).integers((100, 75), (300, 225), (200, 2))
    assert np.median(abs(transfer(points, 1, 1) - points)) < 0.01
    x, y = transfer(points, 1, 3).round().astype(int).clip(0, np.subtract(SIZE, 1)).T
    differences = render(1)[0][points[:, 1], points[:, 0]].astype(int) - render(3)[0][y, x]
    assert np.median(abs(differences)) < 10
