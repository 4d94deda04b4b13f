"""C³Editor: fine-tuning of an image editor until it edits every view consistently with the GT image."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splatward_core.scene.camera import Camera
from splatward_core.settings.edit import EditSettings

from ..engine.phase import Iterations, Phase, StateDict
from ..engine.state_loading import check_shape, load_optimizer, load_tensors
from ..models.editors import FineTunableEditor, SamplingConfig
from ..models.vgg import FeatureExtractor, compute_feature_distance
from ..ops.image import resize_image
from .anchor_propagation import Anchor, AnchorPropagator

LossFn = Callable[[Tensor], Tensor]  # maps an edited image [H, W, 3] to a scalar to minimize

# The adapters' names are stored in checkpoints.
_GT_ADAPTER = "lora_gt"
_MULTI_VIEW_ADAPTER = "lora_mv"
_ADAM_BETAS = (0.9, 0.999)
_ADAM_EPSILON = 1e-8
_WEIGHT_DECAY = 1e-2


@dataclass(frozen=True)
class EditViews:
    """The views to edit, and the GT image that one of them must become."""

    cameras: Sequence[Camera]
    originals: Sequence[Tensor]  # [H, W, 3] each
    gt_view: int
    gt_image: Tensor  # [H, W, 3]

    def compute_distance(self, first_index: int, second_index: int) -> float:
        """Return the distance between two cameras' centers."""
        return float(np.linalg.norm(self.cameras[first_index].position - self.cameras[second_index].position))


class WeightedImage(NamedTuple):
    weight: float
    image: Tensor  # [H, W, 3]


def create_view_sequence(views: EditViews, view_order: str, seed: int) -> list[int]:
    """Return the paper's sequence S, without the GT view at its start."""
    indices = [index for index in range(len(views.cameras)) if index != views.gt_view]
    if view_order == "random":
        return np.random.default_rng(seed).permutation(indices).astype(int).tolist()
    return sorted(indices, key=partial(views.compute_distance, views.gt_view))


def create_loss(
    perceptual: FeatureExtractor, target: WeightedImage, references: Sequence[WeightedImage] = ()
) -> LossFn:
    """Return an L1 and perceptual loss to `target` (eq. 1), plus a perceptual loss to each reference (eq. 2).

    The `references` show other views, so a per-pixel loss to them would be meaningless.
    """
    height, width = target.image.shape[:2]
    with torch.no_grad():
        weighted_features = [
            (weight, perceptual(resize_image(image, height, width)))
            for weight, image in (target, *references)
            if weight
        ]

    def compute_loss(edited_image: Tensor) -> Tensor:
        features = perceptual(edited_image)
        l1_loss = target.weight * (edited_image - target.image).abs().mean()
        return l1_loss + sum(
            weight * compute_feature_distance(features, reference) for weight, reference in weighted_features
        )

    return compute_loss


class FineTuner:
    """Samples and trains an editor whose LoRA `adapters` are attached. It holds the state that the phases share."""

    def __init__(
        self,
        editor: FineTunableEditor,
        adapters: dict[str, list[Tensor]],
        perceptual: FeatureExtractor,
        views: EditViews,
        settings: EditSettings,
        propagator: AnchorPropagator | None,
    ) -> None:
        self.adapters = adapters
        self.perceptual = perceptual
        self.views = views
        self.settings = settings
        self.propagator = propagator
        self.edited_images: list[Tensor] = []  # [H, W, 3] each, in view order; the last phase fills it
        self._editor = editor
        self._sampling_config = SamplingConfig.from_settings(settings, editor.spec)
        self._prompt_embeds = editor.encode_prompt(settings.prompt, self._sampling_config)
        self._image_latents = [editor.encode_image(image) for image in views.originals]
        self._generator = torch.Generator().manual_seed(settings.seed + 1)

    def create_phases(self) -> list[Phase]:
        """Return the phases of `settings.method`, in order."""
        phases: list[Phase] = []
        if self.settings.method != "independent":
            phases.append(GtPriorPhase(self))
            if self.settings.view_iterations:
                phases.append(ViewPropagationPhase(self))
        return [*phases, ViewEditingPhase(self)]

    def render_anchor(self, view_index: int) -> Anchor | None:
        """Return the view's anchor, or None if the method uses none."""
        return None if self.propagator is None else self.propagator.render_anchor(view_index)

    def sample_view(self, view_index: int, anchor: Anchor | None = None) -> Tensor:
        """Return a differentiable edit [H, W, 3] of a view from new noise, inpainted around `anchor` if it is given."""
        original = self.views.originals[view_index]
        edited_image = self._editor.sample(
            self._image_latents[view_index],
            self._prompt_embeds,
            original.shape,
            self._sampling_config,
            self._generator,
            inpaint_image=None if anchor is None else anchor.image,
            inpaint_mask=None if anchor is None else anchor.confidence,
        )
        return edited_image.to(original.device)

    @torch.no_grad()
    def edit_view(self, view_index: int, anchor: Anchor | None = None) -> Tensor:
        """Return the result of `sample_view` without gradients, clipped to [0, 1]."""
        return self.sample_view(view_index, anchor).clamp(0, 1)

    def train_on_view(self, view_index: int, loss_fn: LossFn, optimizer: torch.optim.Optimizer) -> Tensor:
        """Take one optimizer step on a new edit of a view, and return that edit."""
        optimizer.zero_grad()
        edited_image = self.sample_view(view_index)
        loss_fn(edited_image).backward()
        optimizer.step()
        return edited_image.detach()

    def load_view_image(self, view_index: int, image: Tensor) -> Tensor:
        """Check the shape of a checkpoint's `image` of a view, and return it on that view's device."""
        original = self.views.originals[view_index]
        check_shape(image, original.shape)
        return image.to(original.device)

    def state_dict(self) -> StateDict:
        state: StateDict = {"noise": self._generator.get_state(), "edits": self.edited_images}
        if self.propagator is not None:
            state["carry"] = self.propagator.state_dict()
        return state | self._get_adapter_tensors()

    def load_state_dict(self, state: StateDict) -> None:
        check_shape(state["noise"], self._generator.get_state().shape)
        self._generator.set_state(state["noise"])
        self.edited_images = [self.load_view_image(index, image) for index, image in enumerate(state["edits"])]
        if self.propagator is not None:
            self.propagator.load_state_dict(state["carry"])
        load_tensors(self._get_adapter_tensors(), state)

    def _get_adapter_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name} {index}": parameter
            for name, parameters in self.adapters.items()
            for index, parameter in enumerate(parameters)
        }


class _AdapterTrainingPhase(Phase):
    """A phase that trains one adapter, while any other is active and frozen."""

    _optimizer_key: str  # stored in checkpoints

    def __init__(self, tuner: FineTuner, adapter_name: str) -> None:
        self._tuner = tuner
        self._adapter_name = adapter_name
        self._optimizer = torch.optim.AdamW(
            tuner.adapters[adapter_name],
            lr=tuner.settings.learning_rate,
            betas=_ADAM_BETAS,
            eps=_ADAM_EPSILON,
            weight_decay=_WEIGHT_DECAY,
            fused=True,
        )

    def prepare(self) -> None:
        for name, parameters in self._tuner.adapters.items():
            for parameter in parameters:
                parameter.requires_grad_(name == self._adapter_name)

    def state_dict(self) -> StateDict:
        return self._tuner.state_dict() | {self._optimizer_key: self._optimizer.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        self._tuner.load_state_dict(state)
        load_optimizer(self._optimizer, state[self._optimizer_key])


class GtPriorPhase(_AdapterTrainingPhase):
    """Intra-GT prior fitting (eq. 1). Each step trains the GT view's edit toward the GT image."""

    name = "GT prior"
    _optimizer_key = "gt_optimiser"

    def __init__(self, tuner: FineTuner) -> None:
        super().__init__(tuner, _GT_ADAPTER)
        self.step_count = tuner.settings.gt_iterations
        self._loss_fn = create_loss(tuner.perceptual, WeightedImage(1, tuner.views.gt_image))

    def step(self, index: int) -> Iterations:
        yield self._tuner.train_on_view(self._tuner.views.gt_view, self._loss_fn, self._optimizer)


class ViewPropagationPhase(_AdapterTrainingPhase):
    """View propagation (eq. 2). Each step trains on one view, going away from the GT view and then back."""

    name = "view propagation"
    _optimizer_key = "view_optimiser"

    def __init__(self, tuner: FineTuner) -> None:
        settings = tuner.settings
        super().__init__(tuner, _MULTI_VIEW_ADAPTER if settings.separate_loras else _GT_ADAPTER)
        sequence = create_view_sequence(tuner.views, settings.view_order, settings.seed)
        self._view_indices = [*sequence, *reversed(sequence)]
        self._latest_edits = {tuner.views.gt_view: tuner.views.gt_image}  # by view index
        self.step_count = len(self._view_indices)

    def count_iterations(self, step_count: int) -> int:
        return step_count * self._tuner.settings.view_iterations

    def step(self, index: int) -> Iterations:
        tuner = self._tuner
        view_index = self._view_indices[index]
        anchor = tuner.render_anchor(view_index)
        edited_image = tuner.edit_view(view_index, anchor)
        if anchor is None:
            loss_fn = self._create_inter_view_loss(view_index, edited_image)
        else:  # The anchor holds the same information as eq. 2's two reference images, and is aligned per pixel.
            loss_fn = create_loss(tuner.perceptual, WeightedImage(1, anchor.composite_over(edited_image)))
        for _ in range(tuner.settings.view_iterations):
            yield tuner.train_on_view(view_index, loss_fn, self._optimizer)
        self._latest_edits[view_index] = edited_image
        if tuner.propagator is not None:
            tuner.propagator.accumulate_edit(view_index, tuner.edit_view(view_index, anchor))

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"latest_edits": self._latest_edits}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        for view_index, image in state["latest_edits"].items():
            self._latest_edits[view_index] = self._tuner.load_view_image(view_index, image)

    def _create_inter_view_loss(self, view_index: int, edited_image: Tensor) -> LossFn:
        views = self._tuner.views
        settings = self._tuner.settings
        edited_indices = sorted(self._latest_edits.keys() - {view_index})
        closest_index = min(edited_indices, key=partial(views.compute_distance, view_index))
        references = [
            WeightedImage(settings.neighbour_weight, self._latest_edits[closest_index]),
            WeightedImage(settings.gt_weight, views.gt_image),
        ]
        return create_loss(self._tuner.perceptual, WeightedImage(settings.own_weight, edited_image), references)


class ViewEditingPhase(Phase):
    """Inference. Each step edits one view with the fine-tuned editor."""

    name = "editing the views"

    def __init__(self, tuner: FineTuner) -> None:
        self._tuner = tuner
        self.step_count = len(tuner.views.cameras)

    def step(self, index: int) -> Iterations:
        edited_image = self._tuner.edit_view(index, self._tuner.render_anchor(index))
        self._tuner.edited_images.append(edited_image)
        yield edited_image

    def state_dict(self) -> StateDict:
        return self._tuner.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._tuner.load_state_dict(state)


@contextmanager
def open_fine_tuner(
    editor: FineTunableEditor,
    perceptual: FeatureExtractor,
    views: EditViews,
    settings: EditSettings,
    propagator: AnchorPropagator | None = None,
) -> Iterator[FineTuner]:
    """Attach new LoRA adapters to `editor` for the duration of the context, and give their `FineTuner`."""
    names = [_GT_ADAPTER, _MULTI_VIEW_ADAPTER] if settings.separate_loras else [_GT_ADAPTER]
    with editor.attach_lora_adapters(names, settings.lora_rank, settings.seed) as adapters:
        yield FineTuner(editor, adapters, perceptual, views, settings, propagator)
