"""Gaussians as plain arrays with activated opacities: what each packed format is decoded to and encoded from."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from ..lazy_rows import LazyRows
from .origin import ZERO_ORIGIN, find_origin
from .spherical_harmonics import MAX_SH_DEGREE, compute_sh_rotation_matrix, count_sh_rest_coefficients
from .splats import ANTIALIASED_COMMENT, Splats
from .transforms import create_left_multiplication_matrix, replace_zero_quats

_ARRAY_FIELDS = ("positions", "quats", "log_scales", "opacities", "base_colors", "sh_rest")
_OPACITY_MARGIN = 1e-6  # opacities stay this far from 0 and 1, since infinite logits break other programs
_MAX_ROUNDED_OPACITY = 1.001  # a higher opacity is not a rounding error


class _HalfTurn(NamedTuple):
    """A rotation by 180° about a coordinate axis, as signs and a permutation."""

    position_signs: np.ndarray  # [3]
    quat_indices: np.ndarray  # [4]
    quat_signs: np.ndarray  # [4]
    sh_signs: np.ndarray  # [K, 3]


@cache
def _create_half_turn(axis: int, coefficient_count: int) -> _HalfTurn:
    position_signs = np.where(np.arange(3) == axis, 1, -1).astype(np.float32)
    quat_matrix = create_left_multiplication_matrix(np.eye(4, dtype=np.float32)[axis + 1])
    sh_signs = np.ones((coefficient_count, 3), np.float32)
    if coefficient_count:
        sh_signs *= compute_sh_rotation_matrix(np.diag(position_signs), coefficient_count).diagonal().round()[:, None]
    return _HalfTurn(position_signs, np.abs(quat_matrix).argmax(axis=1), quat_matrix.sum(axis=1), sh_signs)


def _normalize_quats(quats: np.ndarray) -> np.ndarray:
    """Return `quats` [N, 4] with unit length. A zero quaternion becomes the identity."""
    components = np.ascontiguousarray(quats.T)  # [4, N], so that each reduction is vectorized
    replace_zero_quats(components.T)
    components /= np.abs(components).max(axis=0)  # so that the norm of a tiny quaternion does not underflow
    components /= np.sqrt(np.square(components).sum(axis=0))
    return np.stack(list(components), axis=1)


@dataclass(frozen=True)
class ActivatedSplats:
    """The attributes of valid Gaussians, with unit quaternions and with opacities instead of logits."""

    positions: np.ndarray  # [N, 3]
    quats: np.ndarray  # [N, 4] wxyz, of unit length
    log_scales: np.ndarray  # [N, 3]
    opacities: np.ndarray  # [N] from 0 to 1
    base_colors: np.ndarray  # [N, 3]
    sh_rest: np.ndarray  # [N, K, 3]
    antialiased: bool = False
    comments: list[str] = field(default_factory=list)
    reader_notices: tuple[str, ...] = ()

    @classmethod
    def from_splats(cls, splats: Splats, *, with_sh_rest: bool = True) -> Self:
        """Convert the valid rows of `splats` to the values with which they are rendered."""
        valid_splats = splats if splats.valid_mask.all() else splats.take(splats.valid_mask)
        return cls.from_valid_splats(valid_splats, with_sh_rest=with_sh_rest)

    @classmethod
    def from_valid_splats(cls, splats: Splats, *, with_sh_rest: bool = True) -> Self:
        """Convert every row of `splats`, without checking that it is valid."""
        log_scales, opacity_logits = splats.compute_filtered_scales_and_logits()
        return cls(
            positions=splats.positions,
            quats=_normalize_quats(splats.quats),
            log_scales=log_scales,
            opacities=0.5 + 0.5 * np.tanh(opacity_logits / 2),  # the sigmoid, in a form that can't overflow
            base_colors=splats.base_colors,
            sh_rest=splats.sh_rest if with_sh_rest else create_empty_sh_rest(len(splats)),
            antialiased=splats.antialiased,
            comments=splats.comments,
        )

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def sh_degree(self) -> int:
        return round((self.sh_rest.shape[1] + 1) ** 0.5) - 1

    @property
    def needs_double_positions(self) -> bool:
        """Whether the positions are at map coordinates, which float32 does not resolve."""
        return self.positions.dtype == np.float64 and find_origin(self.positions, self.log_scales) != ZERO_ORIGIN

    def to_splats(self, *, double_positions: bool | None = None) -> Splats:
        """Convert to the Inria trainer's columns, with a notice for each kind of value that they can't hold.

        `double_positions` defaults to `needs_double_positions`. The blocks of one asset must agree on it.
        """
        if double_positions is None:
            double_positions = self.needs_double_positions
        notices = self.reader_notices
        if self.sh_degree > MAX_SH_DEGREE:
            notices += (f"The file has SH of degree {self.sh_degree}, which is cut to {MAX_SH_DEGREE}.",)
        if (self.opacities > _MAX_ROUNDED_OPACITY).any():
            notices += ("Some opacities are above 1, and are read as 1.",)
        opacities = self.opacities.astype(np.float32).clip(_OPACITY_MARGIN, 1 - _OPACITY_MARGIN)
        splats = Splats.from_arrays(
            positions=self.positions,
            quats=self.quats,
            log_scales=self.log_scales,
            opacity_logits=np.log(opacities / (1 - opacities)),
            base_colors=self.base_colors,
            sh_rest=self.sh_rest[:, : count_sh_rest_coefficients(MAX_SH_DEGREE)],
        )
        if double_positions:
            splats = splats.with_file_positions(self.positions)
        header = tuple(f"comment {to_single_line(text)}" for text in self.comments)
        splats = replace(splats, header=header, reader_notices=notices)
        if self.antialiased and not splats.antialiased:
            splats = splats.with_comment(ANTIALIASED_COMMENT, "")
        return splats

    def list_header_comments(self) -> list[str]:
        """Return the comments to write in a format that has no field for the anti-aliasing mode."""
        return [*self.comments, ANTIALIASED_COMMENT] if self.antialiased else self.comments

    def rotate_180_degrees(self, axis: int) -> Self:
        """Rotate about the coordinate axis with index `axis`. Only signs and order change, so nothing is rounded."""
        half_turn = _create_half_turn(axis, self.sh_rest.shape[1])
        sh_signs = np.empty_like(self.sh_rest, shape=(1, *half_turn.sh_signs.shape))  # equal layouts multiply faster
        sh_signs[0] = half_turn.sh_signs
        return replace(
            self,
            positions=self.positions * half_turn.position_signs,
            quats=self.quats[:, half_turn.quat_indices] * half_turn.quat_signs,
            sh_rest=self.sh_rest * sh_signs,
        )

    def take(self, selection: np.ndarray | slice) -> Self:
        """Return the Gaussians in `selection`, which is an index array or a slice."""
        return replace(self, **{name: getattr(self, name)[selection] for name in _ARRAY_FIELDS})

    def to_lazy_rows(self) -> LazyRows[Self]:
        """Return a table whose blocks are views of these Gaussians."""
        return LazyRows(len(self), self.take)


LazySplats = LazyRows[ActivatedSplats]


def _pad_sh_rest(splats: ActivatedSplats, coefficient_count: int) -> ActivatedSplats:
    missing_count = coefficient_count - splats.sh_rest.shape[1]
    return replace(splats, sh_rest=np.pad(splats.sh_rest, ((0, 0), (0, missing_count), (0, 0))))


def concatenate_splats(parts: list[ActivatedSplats]) -> ActivatedSplats:
    """Concatenate `parts`, with their SH padded to the highest degree. The comments are those of the first."""
    if len(parts) == 1:
        return parts[0]
    coefficient_count = max(part.sh_rest.shape[1] for part in parts)
    padded_parts = [_pad_sh_rest(part, coefficient_count) for part in parts]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in padded_parts]) for name in _ARRAY_FIELDS
    }
    notices = dict.fromkeys(notice for part in parts for notice in part.reader_notices)
    return replace(parts[0], **arrays, reader_notices=tuple(notices))


def to_single_line(text: str) -> str:
    """Make `text` fit for a header comment: join its lines, and replace characters that UTF-8 can't encode."""
    return " ".join(text.splitlines()).encode(errors="replace").decode()


def create_empty_sh_rest(gaussian_count: int) -> np.ndarray:
    """Return the `sh_rest` [gaussian_count, 0, 3] of Gaussians that have no view-dependent color."""
    return np.empty((gaussian_count, 0, 3), np.float32)
