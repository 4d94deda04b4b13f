"""The arithmetic on one Gaussian and one pixel, which numba inlines into the CPU's kernels and into the CUDA kernels.

`projection.py` and `torch_backend.py` are its differentiable reference. With the offset d from a Gaussian's 2D mean,
alpha = opacity · exp(-sigma), where sigma = dᵀ · conic · d / 2.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from splatward_core.scene import spherical_harmonics
from splatward_core.scene.camera import Camera

from ..gaussians import MIN_SQUARED_NORM
from ..projection import EPS_2D, MIN_SQUARED_COMPENSATION, get_image_axes
from .compilation import compile_inline

MIN_ALPHA = 1 / 255  # A Gaussian is skipped at a pixel where its alpha is lower.
MAX_ALPHA = 0.999
MIN_TRANSMITTANCE = 1e-4  # A pixel stops before the Gaussian that would bring its transmittance down to this.

# A Python number would promote the arithmetic to float64, which halves the SIMD width and is slow on most GPUs.
_ZERO, _HALF, _ONE, _TWO = map(np.float32, (0, 0.5, 1, 2))
_MAX_SIGMA = np.float32(6)  # Beyond it, alpha is below `MIN_ALPHA` at any opacity.
_EXP_COEFFICIENTS = tuple(np.float32(1 / math.factorial(power)) for power in range(8, -1, -1))  # of the Taylor series

_evaluate_sh_degree_1 = compile_inline(spherical_harmonics.evaluate_sh_degree_1)
_evaluate_sh_degree_2 = compile_inline(spherical_harmonics.evaluate_sh_degree_2)
_evaluate_sh_degree_3 = compile_inline(spherical_harmonics.evaluate_sh_degree_3)
_DEGREE_2_START = spherical_harmonics.count_sh_rest_coefficients(1)
_DEGREE_3_START = spherical_harmonics.count_sh_rest_coefficients(2)

Scalar = Any  # float32 or float64
Vector = tuple[Scalar, ...]


class KernelAxis(NamedTuple):
    """A camera's parameters along the x or the y axis of its image."""

    direction: Vector  # in the world
    focal_length: Scalar
    principal_point: Scalar
    min_tangent: Scalar
    max_tangent: Scalar
    max_stretch: Scalar


class KernelCamera(NamedTuple):
    """A camera as scalars, which a kernel keeps in registers."""

    position: Vector
    forward: Vector
    near: Scalar
    orthographic: bool
    horizontal: KernelAxis
    vertical: KernelAxis


def pack_camera(camera: Camera) -> np.ndarray:
    """Return the float32 array that `unpack_camera` reads."""
    values = [*camera.position, *camera.rotation[:, 2], camera.near, camera.orthographic]
    for direction, axis in zip(camera.rotation.T[:2], get_image_axes(camera), strict=True):
        perspective_limits = (0, 0, 1) if camera.orthographic else (*axis.tangent_limits, axis.max_stretch)
        values += [*direction, axis.focal_length, axis.principal_point, *perspective_limits]
    return np.array(values, np.float32)


@compile_inline
def read_vector(values: np.ndarray, start: int) -> Vector:
    """Return three consecutive elements of `values`."""
    return values[start], values[start + 1], values[start + 2]


@compile_inline
def read_row(values: np.ndarray, row: int) -> Vector:
    """Return one row of `values` [N, 3]."""
    return values[row, 0], values[row, 1], values[row, 2]


@compile_inline
def _unpack_axis(values: np.ndarray, start: int) -> KernelAxis:
    min_tangent, max_tangent, max_stretch = read_vector(values, start + 5)
    direction = read_vector(values, start)
    return KernelAxis(direction, values[start + 3], values[start + 4], min_tangent, max_tangent, max_stretch)


@compile_inline
def unpack_camera(values: np.ndarray) -> KernelCamera:
    """Read the result of `pack_camera`."""
    horizontal = _unpack_axis(values, 8)
    vertical = _unpack_axis(values, 16)
    return KernelCamera(read_vector(values, 0), read_vector(values, 3), values[6], values[7] > 0, horizontal, vertical)


@compile_inline
def compute_dot(first: Vector, second: Vector) -> Scalar:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


@compile_inline
def subtract_vectors(first: Vector, second: Vector) -> Vector:
    return first[0] - second[0], first[1] - second[1], first[2] - second[2]


@compile_inline
def _scale_vector(vector: Vector, factor: Scalar) -> Vector:
    return vector[0] * factor, vector[1] * factor, vector[2] * factor


@compile_inline
def _clamp_value(value: Scalar, minimum: Scalar, maximum: Scalar) -> Scalar:
    """Clamp `value`, and map NaN to `minimum`."""
    value = value if value > minimum else minimum
    return value if value < maximum else maximum


@compile_inline
def is_finite(value: Scalar) -> bool:
    """Return whether `value` is finite. `math.isfinite` tests value - value, which fast math may fold to zero."""
    return abs(value) < np.float32(math.inf)


@compile_inline
def compute_sigmoid(logit: Scalar) -> Scalar:
    return _ONE / (_ONE + math.exp(-logit))


@compile_inline
def _compute_scaled_axes(quat: Vector, scales: Vector) -> tuple[Vector, Vector, Vector]:
    """Return the columns of M = R S."""
    w, x, y, z = quat
    factor = _TWO / max(w * w + x * x + y * y + z * z, np.float32(MIN_SQUARED_NORM))
    first = (_ONE - factor * (y * y + z * z), factor * (x * y + w * z), factor * (x * z - w * y))
    second = (factor * (x * y - w * z), _ONE - factor * (x * x + z * z), factor * (y * z + w * x))
    third = (factor * (x * z + w * y), factor * (y * z - w * x), _ONE - factor * (x * x + y * y))
    return _scale_vector(first, scales[0]), _scale_vector(second, scales[1]), _scale_vector(third, scales[2])


@compile_inline
def _project_onto_axis(
    axis: KernelAxis, forward: Vector, offset: Vector, inverse_depth: Scalar, scaled_axes: tuple[Vector, ...]
) -> tuple[Scalar, Vector]:
    """Return one pixel coordinate of the mean, and the same row of J M, where J is the projection's Jacobian."""
    tangent = compute_dot(axis.direction, offset) * inverse_depth
    clamped_tangent = _clamp_value(tangent, axis.min_tangent, axis.max_tangent)
    jacobian = subtract_vectors(axis.direction, _scale_vector(forward, clamped_tangent))
    jacobian = _scale_vector(jacobian, axis.focal_length * inverse_depth)
    first, second, third = scaled_axes
    row = (compute_dot(jacobian, first), compute_dot(jacobian, second), compute_dot(jacobian, third))
    return axis.focal_length * tangent + axis.principal_point, row


@compile_inline
def project_gaussian(
    camera: KernelCamera, mean: Vector, quat: Vector, scales: Vector, opacity: Scalar, antialiased: bool
) -> tuple[Vector, Vector, Scalar, Vector, Scalar]:
    """Return a Gaussian's 2D mean, conic, opacity, 2D variances and depth. Its opacity is 0 if it can't be drawn."""
    offset = subtract_vectors(mean, camera.position)
    depth = compute_dot(camera.forward, offset)
    inverse_depth = _ONE / (_ONE if camera.orthographic else depth)
    scaled_axes = _compute_scaled_axes(quat, scales)
    mean_x, row_x = _project_onto_axis(camera.horizontal, camera.forward, offset, inverse_depth, scaled_axes)
    mean_y, row_y = _project_onto_axis(camera.vertical, camera.forward, offset, inverse_depth, scaled_axes)
    minors = (
        row_x[0] * row_y[1] - row_x[1] * row_y[0],
        row_x[1] * row_y[2] - row_x[2] * row_y[1],
        row_x[2] * row_y[0] - row_x[0] * row_y[2],
    )
    epsilon = np.float32(EPS_2D)
    variance_x = compute_dot(row_x, row_x) + epsilon
    variance_y = compute_dot(row_y, row_y) + epsilon
    unfiltered_determinant = compute_dot(minors, minors)
    determinant = unfiltered_determinant + epsilon * (variance_x + variance_y - epsilon)
    conic = (variance_y / determinant, -compute_dot(row_x, row_y) / determinant, variance_x / determinant)
    if antialiased:
        opacity *= math.sqrt(max(unfiltered_determinant / determinant, np.float32(MIN_SQUARED_COMPENSATION)))
    is_valid = (depth > camera.near) & is_drawable((mean_x, mean_y), conic, opacity)
    return (mean_x, mean_y), conic, opacity if is_valid else _ZERO, (variance_x, variance_y), depth


@compile_inline
def is_drawable(mean2d: Vector, conic: Vector, opacity: Scalar) -> bool:
    """Return whether a projected Gaussian is finite, and opaque enough to reach `MIN_ALPHA`."""
    total = mean2d[0] + mean2d[1] + conic[0] + conic[1] + conic[2]
    return (opacity >= np.float32(MIN_ALPHA)) & (conic[0] > _ZERO) & is_finite(total)


@compile_inline
def compute_squared_radius(opacity: Scalar) -> Scalar:
    """Return the squared Mahalanobis distance at which alpha is `MIN_ALPHA`."""
    return _TWO * math.log(opacity / np.float32(MIN_ALPHA))


@compile_inline
def compute_pixel_range(center: Scalar, radius: Scalar, start: int, end: int) -> tuple[Any, Any]:
    """Return the half-open range of the pixels in [start, end) whose centers are within `radius` of `center`."""
    lower = _clamp_value(center + _HALF - radius, np.float32(start), np.float32(end))
    upper = _clamp_value(center + _HALF + radius, np.float32(start), np.float32(end))
    return np.int32(lower), np.int32(upper)


@compile_inline
def _compute_falloff(sigma: Scalar) -> Scalar:
    """Return exp(-sigma) to float32's precision, up to `_MAX_SIGMA`. A call of `math.exp` would prevent SIMD."""
    x = _clamp_value(sigma, _ZERO, _MAX_SIGMA) * np.float32(-1 / 8)
    series = _ZERO
    for coefficient in _EXP_COEFFICIENTS:
        series = series * x + coefficient
    for _ in range(3):  # exp(8x) = exp(x)⁸
        series *= series
    return series


@compile_inline
def compute_alpha(conic: Vector, opacity: Scalar, dx: Scalar, dy: Scalar) -> Scalar:
    """Return a Gaussian's alpha at the offset (dx, dy) from its 2D mean."""
    conic_xx, conic_xy, conic_yy = conic
    sigma = _HALF * (conic_xx * dx * dx + conic_yy * dy * dy) + conic_xy * dx * dy
    return min(np.float32(MAX_ALPHA), opacity * _compute_falloff(sigma))


@compile_inline
def blend_pixel(alpha: Scalar, transmittance: Scalar) -> tuple[Scalar, Scalar]:
    """Return the blend weight of a Gaussian, which is 0 if it is skipped, and the pixel's transmittance behind it."""
    alpha = alpha if alpha >= np.float32(MIN_ALPHA) else _ZERO
    next_transmittance = transmittance * (_ONE - alpha)
    weight = alpha * transmittance if next_transmittance > np.float32(MIN_TRANSMITTANCE) else _ZERO
    return weight, next_transmittance


@compile_inline
def _add_sh_degree(color: Vector, basis: Vector, sh_rest: np.ndarray, gaussian_id: int, start: int) -> Vector:
    red, green, blue = color
    for index in range(len(basis)):
        value = np.float32(basis[index])
        red += value * sh_rest[gaussian_id, start + index, 0]
        green += value * sh_rest[gaussian_id, start + index, 1]
        blue += value * sh_rest[gaussian_id, start + index, 2]
    return red, green, blue


@compile_inline
def shade_gaussian(
    camera: KernelCamera, mean: Vector, color: Vector, sh_rest: np.ndarray, coefficient_count: int, gaussian_id: int
) -> tuple[Vector, Scalar]:
    """Return the base `color` plus the view-dependent part that is in `sh_rest` [N, K, 3], and the depth."""
    offset = subtract_vectors(mean, camera.position)
    if coefficient_count > 0:
        distance = math.sqrt(max(compute_dot(offset, offset), np.float32(MIN_SQUARED_NORM)))
        x, y, z = camera.forward if camera.orthographic else _scale_vector(offset, _ONE / distance)
        color = _add_sh_degree(color, _evaluate_sh_degree_1(x, y, z), sh_rest, gaussian_id, 0)
        if coefficient_count > _DEGREE_2_START:
            color = _add_sh_degree(color, _evaluate_sh_degree_2(x, y, z), sh_rest, gaussian_id, _DEGREE_2_START)
        if coefficient_count > _DEGREE_3_START:
            color = _add_sh_degree(color, _evaluate_sh_degree_3(x, y, z), sh_rest, gaussian_id, _DEGREE_3_START)
    return color, compute_dot(camera.forward, offset)
