"""A Gaussian-splat asset in memory, with each value exactly as its file stored it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Self

import numpy as np

from ..lazy_rows import LazyRows, map_row_slices, run_on_row_slices
from ..notices import NoticeCode, get_notice_code
from .origin import MAX_LOG_SCALE, MIN_LOG_SCALE, ZERO_ORIGIN, Origin, find_origin, get_sample_rows
from .spherical_harmonics import MAX_SH_DEGREE, SH_C0, count_sh_rest_coefficients

MAX_GAUSSIANS = 100_000_000

POSITION_COLUMNS = ("x", "y", "z")
ROTATION_COLUMNS = ("rot_0", "rot_1", "rot_2", "rot_3")
SCALE_COLUMNS = ("scale_0", "scale_1", "scale_2")
SH_DC_COLUMNS = ("f_dc_0", "f_dc_1", "f_dc_2")
RGB_COLUMNS = ("red", "green", "blue")
OPACITY_COLUMN = "opacity"
MIP_FILTER_COLUMN = "filter_3D"  # the standard deviation of Mip-Splatting's 3D smoothing filter

# These two header comments are those that Brush writes.
UP_AXIS_COMMENT = "Vertical axis: "
ANTIALIASED_COMMENT = "SplatRenderMode: mip"

FLAT_LOG_SCALE = -16.0  # the thickness given to a 2DGS disc, which stores only two scales

_MAX_SAFE_LOG_SCALE = 80  # three scales below its exponential have a finite sum in float32
_COMMENT_KEYWORD = "comment"
_BRUSH_SIGNS = np.array([1, 1, -1])  # Brush's "Vertical axis: X Y Z" is the up vector with z negated
_MIN_AXIS_COSINE = np.cos(np.radians(3))  # Brush estimates up from its cameras, so a smaller tilt is noise
_MIN_ROWS_FOR_STATISTICS = 100
_NEAR_ZERO_SCALE = 0.1
_MAX_RADIUS_TO_SCALE_RATIO = 10  # a typical Gaussian above a tenth of the asset's radius is implausibly large
_MAX_UNIT_RANGE_MEAN = 2  # floating-point RGB columns with a higher mean are in the range 0 to 255
_UINT8_MAX = 255.0
_UINT16_MAX = 65535.0
_DTYPE_CACHE_SIZE = 16
_COPY_BLOCK_ROWS = 4096  # the columns of this many rows fit in the CPU cache together
_ITERATION_BLOCK_ROWS = 8192


def list_sh_rest_columns(coefficient_count: int) -> list[str]:
    """Return the `f_rest` column names for `coefficient_count` coefficients per channel, in channel-major order."""
    return [f"f_rest_{index}" for index in range(3 * coefficient_count)]


@lru_cache(maxsize=_DTYPE_CACHE_SIZE)
def has_only_float32_fields(dtype: np.dtype) -> bool:
    """Return whether records of `dtype` can be viewed as the rows of a float32 matrix."""
    names = dtype.names or ()
    return dtype == np.dtype([(name, "<f4") for name in names])


@lru_cache(maxsize=_DTYPE_CACHE_SIZE)
def _create_trainer_dtype(coefficient_count: int) -> np.dtype:
    """Return the dtype of the Inria trainer's rows, without its unused normals."""
    sh_rest_names = list_sh_rest_columns(coefficient_count)
    names = [*POSITION_COLUMNS, *SH_DC_COLUMNS, *sh_rest_names, OPACITY_COLUMN, *SCALE_COLUMNS, *ROTATION_COLUMNS]
    return np.dtype([(name, "<f4") for name in names])


@lru_cache(maxsize=_DTYPE_CACHE_SIZE)
def _find_sh_degree(column_names: tuple[str, ...]) -> int:
    return max(
        degree
        for degree in range(MAX_SH_DEGREE + 1)
        if set(column_names).issuperset(list_sh_rest_columns(count_sh_rest_coefficients(degree)))
    )


def create_record_array(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Interleave `columns`, which have equal lengths, into one record array."""
    row_count = len(next(iter(columns.values())))
    rows = np.empty(row_count, [(name, values.dtype) for name, values in columns.items()])
    for start in range(0, row_count, _COPY_BLOCK_ROWS):
        row_slice = slice(start, start + _COPY_BLOCK_ROWS)
        block = rows[row_slice]
        for name, values in columns.items():
            block[name] = values[row_slice]
    return rows


def _parse_up_vector(text: str) -> np.ndarray | None:
    """Parse the three numbers of Brush's comment into a unit vector, or return None if `text` is not that."""
    try:
        vector = np.array(re.findall(r"[^\s,\[\]]+", text), float).reshape(3) * _BRUSH_SIGNS
    except ValueError:
        return None
    largest_component = np.abs(vector).max()
    if not 0 < largest_component < np.inf:
        return None
    vector /= largest_component  # so that the norm neither overflows nor underflows
    vector /= np.linalg.norm(vector)
    if np.abs(vector).max() > _MIN_AXIS_COSINE:
        vector = vector.round()
    return vector + 0.0  # adding zero turns -0.0 into 0.0


def _match_comment(comments: list[str], pattern: str) -> re.Match[str] | None:
    """Return the first case-insensitive match of `pattern` at the start of one of `comments`."""
    matches = (re.match(pattern, text.strip(), re.IGNORECASE) for text in comments)
    return next(filter(None, matches), None)


def parse_up(comments: list[str]) -> np.ndarray:
    """Return the unit up vector [3] that `comments` state. Trainers mean -Y by "y", and that is the default."""
    vector_match = _match_comment(comments, r"vertical axis:(.*\d.*)")
    up = _parse_up_vector(vector_match[1]) if vector_match else None
    if up is not None:
        return up
    axis_match = _match_comment(comments, r"vertical axis:\s*([+-]?[xyz])$")
    axis = axis_match[1].lower() if axis_match else "y"
    up = np.zeros(3)
    up["xyz".index(axis[-1])] = -1 if axis.startswith("-") or axis == "y" else 1
    return up


def format_up(up: np.ndarray) -> str:
    """Format a unit vector as a "Vertical axis" comment states it: an axis such as "+z", or Brush's three numbers."""
    if np.count_nonzero(up) > 1:
        return " ".join(f"{value:.9g}" for value in up * _BRUSH_SIGNS + 0.0)
    axis = int(np.abs(up).argmax())
    sign = "+" if up[axis] > 0 else "-"
    return sign + "xyz"[axis]


def _has_linear_scales(sample: "Splats") -> bool:
    """Return whether the scale columns appear to hold lengths instead of their logarithms."""
    scales = sample.get_columns([name for name in SCALE_COLUMNS if name in sample.column_names])
    positions = sample.positions
    is_finite = np.isfinite(scales).all(axis=1) & np.isfinite(positions).all(axis=1)
    scales = scales[is_finite]
    positions = positions[is_finite].astype(float)
    if len(scales) <= _MIN_ROWS_FOR_STATISTICS or scales.min() < 0 or scales.max() == 0:
        return False
    # Logs are all positive too in small units, but they don't stop just above 0, nor make Gaussians the asset's size.
    radius = np.median(np.linalg.norm(positions - np.median(positions, axis=0), axis=1))
    max_plausible_log_scale = np.log(max(radius / _MAX_RADIUS_TO_SCALE_RATIO, 1e-30))
    return bool(scales.min() < _NEAR_ZERO_SCALE or np.median(scales) > max_plausible_log_scale)


def _has_activated_opacities(opacity_logits: np.ndarray) -> bool:
    """Return whether `opacity_logits` [N] appear to be opacities to which the sigmoid has been applied."""
    if len(opacity_logits) <= _MIN_ROWS_FOR_STATISTICS:
        return False
    return bool(0 <= opacity_logits.min() < opacity_logits.max() <= 1)


def list_value_notices(valid_mask: np.ndarray, opacity_logits: np.ndarray, sample: "Splats") -> list[str]:
    """Return the reader's notices and those about suspect values. The arrays [N] cover all rows, not only `sample`."""
    notices = list(sample.reader_notices)
    valid_logits = opacity_logits[valid_mask]
    invalid_count = len(valid_mask) - len(valid_logits)
    if invalid_count:
        notices.append(
            f"{invalid_count:,} of {len(valid_mask):,} Gaussians have values that are not numbers, and are left out."
        )
    if _has_activated_opacities(valid_logits):
        notices.append(
            "Every opacity lies between 0 and 1, so the exporter may have stored opacities instead of their"
            " logits. They are read as logits, which would look hazy."
        )
    if _has_linear_scales(sample):
        notices.append(
            "No scale is negative, so the exporter may have stored scales instead of their logs. They are read as"
            " logs, which would make every Gaussian far too large."
        )
    return notices


@dataclass(frozen=True, eq=False)
class Splats:
    """One record for each Gaussian, and the rest of the file's content. Methods return modified copies."""

    rows: np.ndarray
    header: tuple[str, ...] = ()  # the PLY header's lines between "format" and "end_header", unchanged
    newline: str = "\n"
    leading_elements: bytes = b""  # the PLY elements before the vertices, as little-endian bytes
    trailing_elements: bytes = b""  # and those after the vertices
    reader_notices: tuple[str, ...] = ()  # what the file's reader dropped or assumed
    origin: Origin = ZERO_ORIGIN  # `positions` and `transform_splats` are relative to it, and `rows` are not

    @classmethod
    def from_arrays(
        cls,
        positions: np.ndarray,  # [N, 3]
        quats: np.ndarray,  # [N, 4] wxyz
        log_scales: np.ndarray,  # [N, 3]
        opacity_logits: np.ndarray,  # [N]
        base_colors: np.ndarray,  # [N, 3] from 0 to 1
        sh_rest: np.ndarray | None = None,  # [N, K, 3]
    ) -> Self:
        """Create an asset with the Inria trainer's columns, except its unused normals."""
        if sh_rest is None:
            sh_rest = np.empty((len(positions), 0, 3))
        dtype = _create_trainer_dtype(sh_rest.shape[1])
        sh_dc = (base_colors - 0.5) / SH_C0
        arrays = [positions, sh_dc, *sh_rest.transpose(2, 0, 1), opacity_logits[:, None], log_scales, quats]
        values = np.empty((len(positions), len(dtype.names or ())), "<f4")
        for start in range(0, len(values), _COPY_BLOCK_ROWS):
            row_slice = slice(start, start + _COPY_BLOCK_ROWS)
            np.concatenate([array[row_slice] for array in arrays], axis=1, out=values[row_slice])
        return cls(values.view(dtype)[:, 0])

    @classmethod
    def from_blocks(cls, blocks: LazyRows[Self]) -> Self:
        """Concatenate `blocks`, which differ only in their rows and in their reader's notices."""
        schema = blocks.read_first()
        splats = replace(schema, rows=np.empty(len(blocks), schema.rows.dtype))

        def copy_block(row_slice: slice) -> tuple[str, ...]:
            block = blocks.read(row_slice)
            splats._raw_rows[row_slice] = block._raw_rows
            return block.reader_notices

        notices = chain.from_iterable(map_row_slices(copy_block, len(blocks)))
        return replace(splats, reader_notices=tuple(dict.fromkeys(notices)))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.rows.dtype.names or ()

    def has_columns(self, names: Sequence[str]) -> bool:
        return set(names) <= set(self.column_names)

    def get_columns(self, names: Sequence[str]) -> np.ndarray:
        """Return a float32 copy [N, len(names)] of the named columns."""
        if not names:
            return np.empty((len(self), 0), np.float32)
        values = np.empty((len(self), len(names)), np.float32)
        first_index = self._find_adjacent_columns(tuple(names))
        with np.errstate(over="ignore", invalid="ignore"):
            if first_index is not None:
                # As untyped bytes, each row's values are copied at once.
                row_dtype = np.dtype(f"V{values.itemsize * len(names)}")
                values.view(row_dtype)[:, 0] = self._raw_rows.getfield(row_dtype, values.itemsize * first_index)
                return values
            for start in range(0, len(self), _COPY_BLOCK_ROWS):
                row_slice = slice(start, start + _COPY_BLOCK_ROWS)
                np.stack([self.rows[name][row_slice] for name in names], axis=1, out=values[row_slice])
        return values

    def _find_adjacent_columns(self, names: tuple[str, ...]) -> int | None:
        """Return the index of the first of `names`, if all columns are float32 and these follow each other in order."""
        first_index = self.column_names.index(names[0])
        are_adjacent = self.column_names[first_index : first_index + len(names)] == names
        return first_index if are_adjacent and has_only_float32_fields(self.rows.dtype) else None

    def _get_column_views(self) -> dict[str, np.ndarray]:
        return {name: self.rows[name] for name in self.column_names}

    @property
    def positions(self) -> np.ndarray:
        """The float32 positions [N, 3], relative to `origin`."""
        if self.origin == ZERO_ORIGIN:
            return self.get_columns(POSITION_COLUMNS)
        with np.errstate(over="ignore", invalid="ignore"):
            return (self.file_positions - self.origin).astype(np.float32)

    @property
    def file_positions(self) -> np.ndarray:
        """The float64 positions [N, 3], in the file's coordinates."""
        with np.errstate(invalid="ignore"):
            return np.stack([self.rows[name] for name in POSITION_COLUMNS], axis=1, dtype=float)

    @property
    def has_double_positions(self) -> bool:
        return any(self.rows.dtype[name] == np.float64 for name in POSITION_COLUMNS)

    def with_file_positions(self, positions: np.ndarray) -> Self:
        """Store `positions` [N, 3] as doubles."""
        columns = self._get_column_views()
        columns.update(zip(POSITION_COLUMNS, positions.astype("<f8").T, strict=True))
        return replace(self, rows=create_record_array(columns))

    def with_local_origin(self, candidates: Iterable[Origin] = (ZERO_ORIGIN,)) -> Self:
        """Set `origin` to the first candidate from which float32 resolves the asset, or else to a point in it."""
        sample = self._take_sample()
        origin = find_origin(sample.file_positions, sample.log_scales, candidates)
        return self if origin == self.origin else replace(self, origin=origin)

    def _take_sample(self) -> Self:
        return replace(self, rows=self.rows[get_sample_rows(len(self))])

    @property
    def quats(self) -> np.ndarray:
        """The rotations [N, 4] as wxyz quaternions, which are not normalized."""
        return self.get_columns(ROTATION_COLUMNS)

    @property
    def log_scales(self) -> np.ndarray:
        """The logarithms [N, 3] of the standard deviations along each Gaussian's axes."""
        if self.has_columns(SCALE_COLUMNS):
            return self.get_columns(SCALE_COLUMNS)
        disc_log_scales = self.get_columns(SCALE_COLUMNS[:2])
        return np.pad(disc_log_scales, ((0, 0), (0, 1)), constant_values=FLAT_LOG_SCALE)

    @property
    def opacity_logits(self) -> np.ndarray:
        """The opacities [N] before the sigmoid, where +inf is opaque and -inf is transparent."""
        return self.get_columns([OPACITY_COLUMN])[:, 0]

    @property
    def base_color_column_names(self) -> tuple[str, ...]:
        """The columns from which `base_colors` is read."""
        return SH_DC_COLUMNS if self.has_columns(SH_DC_COLUMNS) else RGB_COLUMNS

    @property
    def base_colors(self) -> np.ndarray:
        """The view-independent colors [N, 3], nominally from 0 to 1 and often outside that range."""
        if self.has_columns(SH_DC_COLUMNS):
            return 0.5 + np.float32(SH_C0) * self.get_columns(SH_DC_COLUMNS)
        return self.get_columns(RGB_COLUMNS) / self._rgb_white_level

    @property
    def _has_integer_rgb(self) -> bool:
        return self.rows["red"].dtype.kind != "f"

    @cached_property
    def _rgb_white_level(self) -> float:
        """The value that means white in the RGB columns, inferred from their type and their values."""
        if not self._has_integer_rgb:
            return _UINT8_MAX if np.nanmean(self.get_columns(RGB_COLUMNS)) > _MAX_UNIT_RANGE_MEAN else 1.0
        if self.rows["red"].dtype.itemsize > 1 and self.get_columns(RGB_COLUMNS).max() > _UINT8_MAX:
            return _UINT16_MAX
        return _UINT8_MAX

    @property
    def sh_degree(self) -> int:
        """The highest degree for which all SH columns are present."""
        return _find_sh_degree(self.column_names)

    @property
    def sh_rest(self) -> np.ndarray:
        """The SH coefficients [N, K, 3] of the view-dependent color."""
        coefficient_count = count_sh_rest_coefficients(self.sh_degree)
        values = self.get_columns(list_sh_rest_columns(coefficient_count))
        return values.reshape(len(self), 3, coefficient_count).transpose(0, 2, 1)

    @property
    def rendered_column_names(self) -> tuple[str, ...]:
        """The columns that a render of the asset depends on."""
        names = (
            *POSITION_COLUMNS,
            *self.base_color_column_names,
            *list_sh_rest_columns(count_sh_rest_coefficients(self.sh_degree)),
            OPACITY_COLUMN,
            *SCALE_COLUMNS,
            *ROTATION_COLUMNS,
            MIP_FILTER_COLUMN,
        )
        return tuple(name for name in names if name in self.column_names)

    def compute_filtered_scales_and_logits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the log scales [N, 3] and opacity logits [N] to render, with Mip-Splatting's 3D filter applied."""
        log_scales = self.log_scales.clip(MIN_LOG_SCALE, MAX_LOG_SCALE)
        opacity_logits = self.opacity_logits
        if not self.has_columns([MIP_FILTER_COLUMN]):
            return log_scales, opacity_logits
        # The filter adds its variance to each Gaussian's, and lowers the opacity to preserve the integral.
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            filter_scales = np.abs(np.nan_to_num(self.get_columns([MIP_FILTER_COLUMN]), posinf=0, neginf=0))
            filtered_log_scales = np.logaddexp(2 * log_scales, 2 * np.log(filter_scales)) / 2
            volume_ratios = np.exp((log_scales - filtered_log_scales).sum(1))
            opacities = volume_ratios / (1 + np.exp(-opacity_logits))
            return filtered_log_scales, np.log(opacities / (1 - opacities))

    @cached_property
    def valid_mask(self) -> np.ndarray:
        """The mask [N] of rows that describe a Gaussian. No operation uses the other rows, but files keep them."""
        valid_mask = np.empty(len(self), bool)

        def check_rows(row_slice: slice) -> None:
            valid_mask[row_slice] = replace(self, rows=self.rows[row_slice])._compute_valid_mask()

        with np.errstate(over="ignore", invalid="ignore"):
            run_on_row_slices(check_rows, len(self))
        return valid_mask

    def _compute_valid_mask(self) -> np.ndarray:
        """Return `valid_mask`. Where all columns are float32, only rows with an extreme value are checked by column."""
        if not has_only_float32_fields(self.rows.dtype):
            return self._check_columns_are_finite()
        values = np.ascontiguousarray(self._raw_rows).view("<f4").reshape(len(self), -1)
        valid_mask = np.isfinite(np.einsum("nc->n", values))  # a sum is finite only if each of its terms is
        for name in set(SCALE_COLUMNS).intersection(self.column_names):
            valid_mask &= self.rows[name] < _MAX_SAFE_LOG_SCALE
        if not valid_mask.all():
            valid_mask[~valid_mask] = self.take(~valid_mask)._check_columns_are_finite()
        return valid_mask

    def _check_columns_are_finite(self) -> np.ndarray:
        """Return the mask [N] of rows whose rendered values are finite. An opacity's logit may be infinite."""
        may_be_infinite = (OPACITY_COLUMN, *SCALE_COLUMNS, MIP_FILTER_COLUMN)
        finite_names = [name for name in self.rendered_column_names if name not in may_be_infinite]
        row_sums = np.einsum("nc->n", self.get_columns(finite_names)) + np.einsum("nc->n", np.exp(self.log_scales))
        return np.isfinite(row_sums) & ~np.isnan(self.opacity_logits)

    def iterate_blocks(self) -> Iterator[tuple[slice, Self]]:
        """Yield the asset in blocks that share its memory and fit in the CPU cache, each with its row slice."""
        for start in range(0, len(self), _ITERATION_BLOCK_ROWS):
            row_slice = slice(start, start + _ITERATION_BLOCK_ROWS)
            yield row_slice, replace(self, rows=self.rows[row_slice])

    @property
    def _raw_rows(self) -> np.ndarray:
        """Each row as untyped bytes, which numpy copies several times faster than it does field by field."""
        return self.rows.view(f"V{self.rows.itemsize}")

    def to_lazy_rows(self) -> LazyRows[Self]:
        """Return a table whose blocks are views of these rows."""
        return LazyRows(len(self), self.take)

    def to_schema(self) -> Self:
        """Return the asset with no rows: the dtypes of its columns, and the rest of the file's content."""
        return replace(self, rows=np.empty(0, self.rows.dtype))

    def copy(self) -> Self:
        return replace(self, rows=self._raw_rows.copy().view(self.rows.dtype))

    @property
    def comments(self) -> list[str]:
        """The text of each comment line in `header`."""
        comment_lines = [line.strip() for line in self.header if line.split()[:1] == [_COMMENT_KEYWORD]]
        return [line[len(_COMMENT_KEYWORD) + 1 :] for line in comment_lines]

    @property
    def up(self) -> np.ndarray:
        """The unit up vector [3]."""
        return parse_up(self.comments)

    @property
    def antialiased(self) -> bool:
        """Whether the asset was trained with Mip-Splatting's 2D filter."""
        mode_match = _match_comment(self.comments, r"SplatRenderMode:\s*mip|postshot\.anti_aliasing\s*=\s*1")
        return mode_match is not None or self.has_columns([MIP_FILTER_COLUMN])

    def list_notices(self) -> list[str]:
        """Return what the user should know about the file's values before relying on a result."""
        return list_value_notices(self.valid_mask, self.opacity_logits, self._take_sample())

    def with_up(self, axis: str) -> Self:
        """Declare the up axis in the header, as in "+z". No Gaussian moves."""
        other_lines = [line for line in self.header if UP_AXIS_COMMENT.lower().strip() not in line.lower()]
        header = (f"{_COMMENT_KEYWORD} {UP_AXIS_COMMENT}{axis}", *other_lines)
        notices = tuple(text for text in self.reader_notices if get_notice_code(text) != NoticeCode.UNKNOWN_UP_AXIS)
        return replace(self, header=header, reader_notices=notices)

    def take(self, selection: np.ndarray | slice) -> Self:
        """Return the rows in `selection`, which is an index array or a mask, or a slice for a view."""
        return replace(self, rows=self._raw_rows[selection].view(self.rows.dtype))

    def concatenate(self, other: Self) -> Self:
        """Append the rows of `other`, which has the same columns."""
        return replace(self, rows=np.concatenate([self.rows, other.rows]))

    def with_base_colors(self, colors: np.ndarray, where: np.ndarray | slice = slice(None)) -> Self:
        """Set the base colors of the rows `where` to `colors` [M, 3], in each form in which the file stores them."""
        result = self
        if self.has_columns(SH_DC_COLUMNS):
            result = result.with_columns(SH_DC_COLUMNS, (colors - 0.5) / np.float32(SH_C0), where)
        # Beside f_dc, the RGB columns are a copy for point viewers, which would otherwise reveal the old colors.
        if self.has_columns(RGB_COLUMNS):
            rgb = colors * self._rgb_white_level
            if self._has_integer_rgb:
                rgb = np.rint(rgb).clip(0, self._rgb_white_level)
            result = result.with_columns(RGB_COLUMNS, rgb, where)
        return result

    def with_columns(self, names: Sequence[str], values: np.ndarray, where: np.ndarray | slice = slice(None)) -> Self:
        """Set `values` [M, len(names)] in the rows `where`. A new column is zero in the other rows."""
        new_columns = {name: np.zeros(len(self), "<f4") for name in names if name not in self.column_names}
        rows = create_record_array(self._get_column_views() | new_columns) if new_columns else self.copy().rows
        for name, column in zip(names, values.T, strict=True):
            rows[name][where] = column
        return replace(self, rows=rows)

    def with_color_offsets(self, offsets: np.ndarray, where: np.ndarray) -> Self:
        """Add `offsets` [M, 3] to the base colors of the rows `where`. Quantization never enlarges an offset."""
        if not self.has_columns(SH_DC_COLUMNS) and self._has_integer_rgb:
            offsets = np.trunc(offsets * self._rgb_white_level) / self._rgb_white_level
        return self.with_base_colors(self.base_colors[where] + offsets, where)

    def with_comment(self, prefix: str, text: str | None) -> Self:
        """Replace the comments that start with `prefix` by `prefix + text`, or remove them if `text` is None."""
        line_prefix = f"{_COMMENT_KEYWORD} {prefix}"
        header = tuple(line for line in self.header if not line.strip().startswith(line_prefix))
        if text is not None:
            header = (line_prefix + text, *header)
        return replace(self, header=header)
