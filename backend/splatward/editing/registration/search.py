"""An exhaustive search over zoom and shift, by correlating thumbnails in the Fourier domain."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import fft

from .features import compute_orientation_features
from .warp import Warp, resize_array

# The range of the image's size relative to the view's, as the geometric mean of the two axes: cropped, or padded.
MIN_EXTENT = 0.35
MAX_EXTENT = 2.5
_SCALE_STEP = 4  # pixels by which the thumbnail's size changes between two scales
_MAX_STRETCH = 2.5  # of an image that was resized to another aspect ratio
_MIN_STRETCH = 1.03  # The refinement finds a smaller one.
_MAX_ELONGATION = 4  # of the image, relative to the view's size
_MIN_THUMBNAIL_SIZE = 8  # pixels
_SHIFT_MARGIN = 0.4  # of the thumbnail's size: limits how much of a shifted image wraps around
_FFT_SIZE_MULTIPLE = 32  # lets several scales share the views' spectra


def _compute_complex_features(image: np.ndarray, width: int, height: int) -> np.ndarray:
    return compute_orientation_features(resize_array(image, width, height)).view(np.complex64)[..., 0]


def _generate_image_sizes(image_size: np.ndarray, view_size: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each width and height [2], in the view's pixels, that the image may span."""
    shapes = [image_size * np.sqrt(view_size.prod() / image_size.prod())]  # with square pixels, and the view's area
    stretch = (image_size / view_size).max() / (image_size / view_size).min()
    if _MIN_STRETCH < stretch < _MAX_STRETCH:
        shapes.append(view_size)
    log_step = _SCALE_STEP / view_size.max()
    exponents = np.arange(round(np.log(MIN_EXTENT) / log_step), round(np.log(MAX_EXTENT) / log_step) + 1)
    for shape in shapes:
        for exponent in exponents:
            size = np.round(shape * np.exp(exponent * log_step)).astype(int)
            if size.min() >= _MIN_THUMBNAIL_SIZE and size.max() <= _MAX_ELONGATION * view_size.max():
                yield size


def search_warps(image: np.ndarray, views: Sequence[np.ndarray], resolution: int) -> list[tuple[float, Warp]]:
    """Return the best score and warp of `image` [H, W, 4] for each of `views` [h, w, 4], which have one size.

    The views are reduced to a longer side of `resolution` pixels. A score is only comparable within one search.
    """
    view_size = np.array(views[0].shape[1::-1])
    view_size = np.maximum(np.round(view_size * resolution / view_size.max()), 1).astype(int)
    image_size = np.array(image.shape[1::-1])
    reduced_size = np.ceil(image_size * min(1, _MAX_ELONGATION * resolution / image_size.max())).astype(int)
    image = resize_array(image, *reduced_size.tolist())
    view_features = np.stack([_compute_complex_features(view, *view_size.tolist()) for view in views])  # [V, h, w]
    view_norms = np.linalg.norm(view_features, axis=(1, 2)) + 1
    results = [(0.0, Warp.from_rectangle((0, 0), (1, 1)))] * len(views)
    view_spectra = np.empty((0, 0, 0))
    for size in _generate_image_sizes(image_size, view_size):
        padded_size = np.maximum(size, view_size) + _SHIFT_MARGIN * np.minimum(size, view_size)
        period = np.ceil(padded_size / _FFT_SIZE_MULTIPLE).astype(int) * _FFT_SIZE_MULTIPLE  # [2] x and y
        fft_shape = tuple(period[::-1])
        if view_spectra.shape[1:] != fft_shape:
            view_spectra = fft.fft2(view_features, fft_shape).conj()
        image_spectrum = fft.fft2(_compute_complex_features(image, *size.tolist()), fft_shape)
        correlations = fft.ifft2(view_spectra * image_spectrum, overwrite_x=True).real.reshape(len(views), -1)
        # The noise of a correlation grows with the square root of the overlap, which would favor large scales.
        overlap = np.minimum(size / view_size, 1).prod()
        scores = correlations.max(axis=1) / view_norms / np.sqrt(overlap)
        for index, score in enumerate(scores):
            if score > results[index][0]:
                peak = np.array(np.unravel_index(correlations[index].argmax(), fft_shape)[::-1])
                # The peak is known modulo the period. The shift nearest to a centered view has the most overlap.
                shift = peak - period * np.round((peak - (size - view_size) / 2) / period)
                results[index] = (float(score), Warp.from_rectangle(shift / size, view_size / size))
    return results
