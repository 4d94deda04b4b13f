"""Assets, deliveries and traces for the tests of fingerprints. Nothing here needs torch."""

import hashlib
import itertools

import numpy as np

from splatward_core import Splats, create_record_array, read_splats, trace_file, write_fingerprinted_copy, write_splats

from .scenes import create_ball_columns


def create_asset(count=1500, seed=0, size=0.03):
    return Splats(create_record_array(create_ball_columns(count, degree=0, seed=seed, size=size)))


def seed_keys(monkeypatch, start=0):
    """Replace the cryptographic generator with a reproducible sequence."""
    numbers = itertools.count(start)
    monkeypatch.setattr("secrets.token_bytes", lambda size: hashlib.shake_128(b"%d" % next(numbers)).digest(size))


def deliver_copy(splats, recipient_name, path, asset_name="ball"):
    """Write the recipient's copy to `path`, and return it as it is read back."""
    write_fingerprinted_copy(splats, path, recipient_name=recipient_name, asset_name=asset_name, file_name=path.name)
    return read_splats(path)


def trace_splats(splats, path):
    write_splats(splats, path)
    return trace_file(path)


def list_recipients(summary):
    return [match["recipient"] for match in summary["matches"]]


def create_similarity(seed, *, mirror=False):
    """Return a random similarity [4, 4]."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    rotation *= np.linalg.det(rotation) * (-1 if mirror else 1)
    matrix = np.eye(4)
    matrix[:3, :3] = rotation * rng.uniform(0.2, 5)
    matrix[:3, 3] = rng.normal(size=3)
    return matrix
