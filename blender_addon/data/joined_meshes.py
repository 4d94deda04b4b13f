"""Reads assets that Object > Join has merged. Blender matches attributes by name, and fills missing ones with zeros.

Each point therefore stores a schema code, which records the features and the SH degree of the file that it came from.
"""

from dataclasses import replace

import numpy as np

from .. import core

_SH_DEGREE_COUNT = 4
_CHANNEL_COUNT = 3


def compute_schema_code(schema: core.Splats) -> int:
    """Return the stored code of `schema`. It is never 0, which is what the points of an ordinary mesh get."""
    features = [
        schema.has_columns(core.SH_DC_COLUMNS),
        schema.has_columns(core.SCALE_COLUMNS),
        schema.antialiased,
        schema.has_columns(["filter_3D"]),
    ]
    feature_bits = sum(1 << index for index, is_present in enumerate(features) if is_present)
    return (1 + feature_bits) * _SH_DEGREE_COUNT + schema.sh_degree


def widen_schema(schema: core.Splats, schema_codes: np.ndarray, mesh_name: str) -> core.Splats:
    """Return `schema` with the columns of the highest SH degree in `schema_codes` [N]. Raise if no file holds them."""
    min_code = int(schema_codes.min())
    max_code = int(schema_codes.max())
    if min_code == 0:
        raise core.SplatwardError(f"{mesh_name} has points that are not Gaussians: undo the join, or delete them.")
    feature_sets = {code // _SH_DEGREE_COUNT for code in (min_code, max_code, compute_schema_code(schema))}
    if len(feature_sets) > 1:
        raise core.SplatwardError(
            f"{mesh_name} joins assets of different kinds (2D and 3D Gaussians, anti-aliased and not, or with colours"
            " stored differently), which one file can't hold: undo the join."
        )
    sh_columns = core.list_sh_rest_columns(core.count_sh_rest_coefficients(max_code % _SH_DEGREE_COUNT))
    added_columns = [(name, "<f4") for name in sh_columns if name not in schema.column_names]
    return replace(schema, rows=np.empty(0, schema.rows.dtype.descr + added_columns))


def reorder_sh_columns(values: dict[str, np.ndarray], schema_codes: np.ndarray) -> None:
    """Move the SH coefficients of lower-degree points to their columns at the highest degree, in place.

    The columns are channel-major, so f_rest_3 is green's first coefficient at degree 1, and red's fourth at degree 3.
    """
    coefficient_count = sum(name.startswith("f_rest_") for name in values) // _CHANNEL_COUNT
    column_names = core.list_sh_rest_columns(coefficient_count)
    min_degree = int(schema_codes.min()) % _SH_DEGREE_COUNT
    for degree in range(max(min_degree, 1), _SH_DEGREE_COUNT):
        source_count = core.count_sh_rest_coefficients(degree)
        if source_count >= coefficient_count:
            break
        rows = np.flatnonzero(schema_codes % _SH_DEGREE_COUNT == degree)
        source_columns = [values[name][rows] for name in column_names[: _CHANNEL_COUNT * source_count]]
        for column_index, name in enumerate(column_names):
            channel, coefficient = divmod(column_index, coefficient_count)
            is_stored = coefficient < source_count
            values[name][rows] = source_columns[channel * source_count + coefficient] if is_stored else 0
