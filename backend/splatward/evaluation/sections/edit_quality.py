"""The report's Edits section: C³Editor's metrics of an edited asset, computed on its renders."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...models.clip import Clip, load_clip
from ...models.inception import load_inception
from ..context import EvaluationContext, sample_cameras_evenly
from ..metrics.distribution import compute_frechet_distance, compute_pca_projection
from ..reference_views import ReferenceViews
from ..results import Metrics, NotMeasurableError, SectionResult, load_optional_model, try_measure

_QUICK_VIEW_COUNT = 8  # per split
_CLIP_SCORE_SCALE = 100  # of a cosine similarity, as in the paper
_MIN_PCA_EXTENT = 1e-9  # avoids a division by zero


def evaluate_edit_quality(context: EvaluationContext) -> SectionResult:
    """Measure how well the edit follows the first prompt, and how consistent its views are."""
    settings = context.settings
    context.progress.start_stage("Measuring the edit", len(context.rig_cameras))
    clip = try_measure(load_optional_model, load_clip, settings.clip)
    view_count = settings.views if settings.full else _QUICK_VIEW_COUNT
    metrics: Metrics = {}
    embeddings = {}  # [views, D] for each asset and split
    for split, rig_cameras in context.rig_cameras.items():
        cameras = sample_cameras_evenly(rig_cameras, view_count)
        cameras = [camera.with_resolution(settings.resolution) for camera in cameras]
        reference_views = ReferenceViews(context.original, cameras)
        changed_images = reference_views.render_images(context.changed)
        metrics[split] = {
            "pictures": len(cameras),
            "fid": try_measure(_measure_fid, context, reference_views.images, changed_images),
        }
        if isinstance(clip, Clip):
            embeddings["original", split] = _encode_images(clip.encode_image, reference_views.images)
            embeddings["changed", split] = _encode_images(clip.encode_image, changed_images)
            metrics[split]["image_text"] = try_measure(_measure_text_score, context, clip, embeddings["changed", split])
            metrics[split]["image_image"] = try_measure(_measure_view_consistency, embeddings["changed", split])
        else:  # `clip` is the placeholder that gives the reason.
            metrics[split] |= {"image_text": clip, "image_image": clip}
        context.progress.advance()
    metrics["pca"] = _compute_pca_points(embeddings) if isinstance(clip, Clip) else clip
    return SectionResult(metrics)


def _encode_images(encode: Callable[[Tensor], Tensor], images: Sequence[Tensor]) -> Tensor:
    return torch.stack([encode(image) for image in images])


def _require_two_views(view_count: int) -> None:
    if view_count < 2:
        raise NotMeasurableError("This needs two cameras or more.")


def _measure_fid(context: EvaluationContext, original_images: list[Tensor], changed_images: list[Tensor]) -> float:
    inception = load_optional_model(load_inception, context.settings.inception)
    _require_two_views(len(original_images))
    original_features = _encode_images(inception, original_images)
    changed_features = _encode_images(inception, changed_images)
    return compute_frechet_distance(original_features, changed_features)


def _measure_text_score(context: EvaluationContext, clip: Clip, embeddings: Tensor) -> float:
    """Return the mean CLIP score of the unit `embeddings` [views, D] with the first prompt's target caption."""
    if not context.prompts:
        raise NotMeasurableError("This needs the edit's prompt.")
    similarities = embeddings @ clip.encode_text(context.prompts[0].after)
    return _CLIP_SCORE_SCALE * float(similarities.mean())


def _measure_view_consistency(embeddings: Tensor) -> float:
    """Return the mean CLIP score over all pairs of different views, given their unit `embeddings` [views, D]."""
    view_count = len(embeddings)
    _require_two_views(view_count)
    off_diagonal_sum = (embeddings @ embeddings.T).sum() - view_count
    return _CLIP_SCORE_SCALE * float(off_diagonal_sum / (view_count * (view_count - 1)))


def _compute_pca_points(embeddings: dict[tuple[str, str], Tensor]) -> list[Metrics]:
    """Return one point per view, with coordinates in [-1, 1], given the embeddings of each asset and split."""
    coordinates = compute_pca_projection(torch.cat(list(embeddings.values())))
    coordinates = coordinates / coordinates.abs().max().clamp_min(_MIN_PCA_EXTENT)
    labels = [label for label, view_embeddings in embeddings.items() for _ in view_embeddings]
    return [
        {"asset": asset, "split": split, "x": x, "y": y}
        for (asset, split), (x, y) in zip(labels, coordinates.tolist(), strict=True)
    ]
