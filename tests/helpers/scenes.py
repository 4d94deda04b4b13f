"""Scenes for tests: generated ones, and real scans from an optional directory outside the repository."""

from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
DATASET_DIRECTORY = ROOT.parent / "shared" / "scenes"
# The quickest settings at which the default ball measures as protected. Fewer steps give a failed protection.
EFFECTIVE_PROTECTION_SETTINGS = {"resolution": 32, "steps": 14, "seed": 1234567}

_PLY_TYPE_NAMES = {"f4": "float", "f8": "double", "u1": "uchar", "i4": "int", "u4": "uint"}


def get_dataset_path(name):
    """Return the path of a real scene, or skip the test if it is absent."""
    path = DATASET_DIRECTORY / name
    if not path.exists():
        pytest.skip(f"{name} is not in {DATASET_DIRECTORY}")
    return path


def create_ball_columns(count=300, degree=1, seed=0, size=0.08):
    """Return the columns of `count` random Gaussians in a spherical shell, in the Inria trainer's order."""
    rng = np.random.default_rng(seed)
    positions = rng.normal(size=(count, 3))
    positions *= rng.uniform(0.6, 1, (count, 1)) / np.linalg.norm(positions, axis=1, keepdims=True)
    sh_rest_column_count = 3 * ((degree + 1) ** 2 - 1)
    columns = dict(zip("xyz", positions.T, strict=True))
    columns |= {f"n{axis}": np.zeros(count) for axis in "xyz"}
    columns |= {f"f_dc_{index}": rng.normal(0, 1.2, count) for index in range(3)}
    columns |= {f"f_rest_{index}": rng.normal(0, 0.2, count) for index in range(sh_rest_column_count)}
    columns["opacity"] = rng.normal(1.5, 2, count)
    columns |= {f"scale_{index}": np.log(size) + rng.normal(0, 0.5, count) for index in range(3)}
    columns |= {f"rot_{index}": rng.normal(size=count) for index in range(4)}
    return {name: column.astype("<f4") for name, column in columns.items()}


def encode_ply(columns, comments=(), form="binary_little_endian", newline="\n"):
    """Encode a PLY file from the format's specification, independently of the code under test."""
    byte_order = ">" if form == "binary_big_endian" else "<"
    type_codes = {name: column.dtype.str[1:] for name, column in columns.items()}
    rows = np.rec.fromarrays(list(columns.values()), [(name, byte_order + code) for name, code in type_codes.items()])
    header_lines = [
        "ply",
        f"format {form} 1.0",
        *(f"comment {text}" for text in comments),
        f"element vertex {len(rows)}",
        *(f"property {_PLY_TYPE_NAMES[code]} {name}" for name, code in type_codes.items()),
        "end_header",
    ]
    header = "".join(line + newline for line in header_lines).encode()
    if form == "ascii":
        return header + "".join(" ".join(map(repr, row)) + newline for row in rows.tolist()).encode()
    return header + rows.tobytes()


def write_ply(path, columns=None, **options):
    """Write `columns`, by default those of `create_ball_columns`, to `path`, and return `path`."""
    if columns is None:
        columns = create_ball_columns()
    path.write_bytes(encode_ply(columns, **options))
    return path


def select_columns(columns, *prefixes):
    return {name: column for name, column in columns.items() if name.startswith(prefixes)}


def drop_columns(columns, *prefixes):
    return {name: column for name, column in columns.items() if not name.startswith(prefixes)}


# Each entry is a file's content, and text that its error message must contain.
BAD_FILES = {
    "empty": (b"", "is empty"),
    "truncated": (encode_ply(create_ball_columns())[:-500], "cut short"),
    "truncated header": (encode_ply(create_ball_columns())[:200], "cut short"),
    "plain cloud": (encode_ply(select_columns(create_ball_columns(), "x", "y", "z")), "plain point cloud"),
    "png image": (b"\x89PNG\r\n\x1a\n" + bytes(100), "not a PLY"),
    "no rows": (encode_ply(create_ball_columns(0)), "holds no Gaussians"),
    "no rotations": (encode_ply(drop_columns(create_ball_columns(), "rot")), "lacks the columns rot_0"),
    "excessive row count": (
        encode_ply(create_ball_columns()).replace(b"vertex 300", b"vertex 99999999999"),
        "the limit is",
    ),
}

MAP_OFFSET = np.array([500_000.0, -100.0, 5_000_000.0])


def move_to_map(columns, offset=MAP_OFFSET):
    """Return the columns with their positions moved by `offset`, as doubles."""
    return columns | {axis: columns[axis].astype(float) + delta for axis, delta in zip("xyz", offset, strict=True)}


def get_positions(rows):
    """Return the positions [N, 3] of columns or of a record array, as doubles."""
    return np.stack([rows[axis] for axis in "xyz"], axis=1, dtype=float)
