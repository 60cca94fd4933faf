"""A road seen by a pinhole camera, 8 meters high and tilted down."""

import itertools

import cv2
import numpy as np

IMAGE_SIZE = (540, 960)
FOCAL_PIXELS, CAMERA_HEIGHT_METERS, TILT_RADIANS = 1000, 8, 0.33


def project_point(x, y, z=0.0):
    """Return the pixel of a point that is `x` meters right of the camera, `y` ahead of it and `z` above the road."""
    cosine, sine, drop = np.cos(TILT_RADIANS), np.sin(TILT_RADIANS), CAMERA_HEIGHT_METERS - z
    offset = np.array([x, drop * cosine - y * sine]) / (y * cosine + drop * sine)
    return FOCAL_PIXELS * offset + np.array(IMAGE_SIZE[::-1]) / 2


def project_car(x, y):
    """Return the box of a cuboid of 1.8 by 4.4 by 1.5 meters, clipped to the image."""
    corners = np.array([project_point(*p) for p in itertools.product((x - 0.9, x + 0.9), (y - 2.2, y + 2.2), (0, 1.5))])
    return np.concatenate([corners.min(0), corners.max(0)]).clip(0, IMAGE_SIZE[::-1] * 2)


CORNERS = np.array([project_point(*point) for point in ((-4, 16), (4, 16), (4, 36), (-4, 36))])
GROUND_PLANE = [",".join(f"{value:.1f}" for value in CORNERS.ravel()), "8x20"]


def render_road(vehicles, time):
    """Draw each (sprite, x, y at time 0, km/h along y) upright on the road, 3 meters wide, farthest first."""
    image = np.full((*IMAGE_SIZE, 3), (90, 130, 100), np.uint8)
    road = [project_point(*point) for point in ((-6, 5), (6, 5), (6, 500), (-6, 500))]
    cv2.fillPoly(image, [np.array(road, np.int32)], (120, 120, 120))
    positions = [(y + time * speed_kmh / 3.6, x, sprite) for sprite, x, y, speed_kmh in vehicles]
    for y, x, sprite in sorted((p for p in positions if 8 < p[0] < 70), key=lambda position: -position[0]):
        (left, bottom), (right, _) = project_point(x - 1.5, y), project_point(x + 1.5, y)
        scale = (right - left) / sprite.shape[1]
        matrix = np.array([[scale, 0, left], [0, scale, bottom - scale * sprite.shape[0]]])
        cv2.warpAffine(sprite, matrix, IMAGE_SIZE[::-1], image, borderMode=cv2.BORDER_TRANSPARENT)
    return image
