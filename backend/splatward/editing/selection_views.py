"""The views in which a part is selected, and the cache that keeps them for the next click on the same asset."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from splatward_core import Camera

from ..engine import memory
from ..rendering import Gaussians, render
from .mask_voting import VotingView

Value = TypeVar("Value")

MAX_CACHE_BYTES = 400 << 20
CACHE_TIMEOUT_SECONDS = 600  # after the last selection, so that an idle worker holds no renders of an asset
_BACKGROUND_COLOR = (0.5, 0.5, 0.5)  # gray, against which both dark and light parts have an outline


def _count_bytes(value: Any) -> int:
    """Return the size of the tensors in `value`, which may nest them in dataclasses, tuples and lists."""
    if isinstance(value, Tensor):
        return value.nbytes
    if is_dataclass(value):
        value = list(vars(value).values())
    return sum(map(_count_bytes, value)) if isinstance(value, tuple | list) else 0


class TensorCache:
    """A cache that evicts the least recently used values once their tensors exceed `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # each value, with its size

    def find_value(self, key: Hashable) -> Any:
        """Return the value of `key`, or None."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def store_value(self, key: Hashable, value: Any) -> None:
        self._entries[key] = (value, _count_bytes(value))
        while sum(size for _, size in self._entries.values()) > self._max_bytes:
            self._entries.popitem(last=False)

    def load_value(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value of `key`, after calling `compute` for it if necessary."""
        value = self.find_value(key)
        if value is None:
            value = compute()
            self.store_value(key, value)
        return cast(Value, value)


@memory.cache_model(1)
def _load_cache(digest: str) -> TensorCache:
    """Return the cache for `digest`. Any other digest replaces it."""
    return TensorCache(MAX_CACHE_BYTES)


_expiry_timers: list[threading.Timer] = []


def _restart_expiry_timer() -> None:
    while _expiry_timers:
        _expiry_timers.pop().cancel()
    timer = threading.Timer(CACHE_TIMEOUT_SECONDS, memory.unload_cached_model, [_load_cache])
    timer.daemon = True
    timer.start()
    _expiry_timers.append(timer)


def _compute_digest(gaussians: Gaussians, owner: Hashable) -> str:
    hasher = hashlib.sha256(repr((owner, len(gaussians), gaussians.antialiased)).encode())
    for tensor in gaussians.parameters().values():
        hasher.update(tensor.flatten().cpu().numpy().data)
    return hasher.hexdigest()


def get_camera_key(camera: Camera) -> Hashable:
    """Return a key that is equal for cameras with the same values."""
    intrinsics = (camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy)
    return (*intrinsics, camera.orthographic, camera.near, *camera.position.tolist(), *camera.rotation.flat)


class Sphere(NamedTuple):
    center: tuple[float, ...]
    radius: float


class SelectionViews:
    """Renders and embeds views of `gaussians`. Only a job with the same Gaussians and `owner` reuses the results.

    A view with a `crop` shows only the Gaussians inside it, so its cost does not grow with the rest of the scene.
    """

    def __init__(self, gaussians: Gaussians, owner: Hashable) -> None:
        self.gaussians = gaussians
        self.cache = _load_cache(_compute_digest(gaussians, owner))
        self._last_crop: tuple[Sphere, Tensor, Gaussians] | None = None
        _restart_expiry_timer()

    def _crop_gaussians(self, crop: Sphere) -> tuple[Tensor, Gaussians]:
        """Return the indices [M] of the Gaussians inside `crop`, and those Gaussians."""
        if self._last_crop is None or self._last_crop[0] != crop:
            means = self.gaussians.means
            ids = ((means - means.new_tensor(crop.center)).norm(dim=1) < crop.radius).nonzero()[:, 0]
            self._last_crop = (crop, ids.cpu(), self.gaussians if len(ids) == len(means) else self.gaussians.take(ids))
        return self._last_crop[1:]

    def load_voting_view(self, camera: Camera, crop: Sphere | None = None) -> VotingView:
        """Return the blend weights through which a mask of `camera` votes."""

        def compute_view() -> VotingView:
            if crop is None:
                return VotingView.from_camera(self.gaussians, camera)
            ids, gaussians = self._crop_gaussians(crop)
            view = VotingView.from_camera(gaussians, camera)
            return replace(view, weights=replace(view.weights, gaussian_ids=ids[view.weights.gaussian_ids]))

        return self.cache.load_value(("weights", get_camera_key(camera), crop), compute_view)

    @torch.no_grad()
    def load_image(self, camera: Camera, crop: Sphere | None = None) -> Tensor:
        """Return the render [H, W, 3] of `camera`, on the CPU."""

        def render_image() -> Tensor:
            gaussians = self.gaussians if crop is None else self._crop_gaussians(crop)[1]
            return render(gaussians, camera, _BACKGROUND_COLOR)[0].cpu()

        return self.cache.load_value(("image", get_camera_key(camera), crop), render_image)

    @torch.no_grad()
    def load_embedding(self, model: Any, model_name: str, camera: Camera, crop: Sphere | None = None) -> Any:
        """Return the result of `model.embed_image` for the render of `camera`."""
        key = ("embedding", model_name, get_camera_key(camera), crop)
        return self.cache.load_value(key, lambda: model.embed_image(self.load_image(camera, crop)))
