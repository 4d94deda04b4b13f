"""The methods of the AdLift paper, which add trainable safeguard Gaussians and leave the original ones unchanged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splatward_core.scene.camera import Camera

from ...engine.phase import Iterations, Phase, StateDict
from ...engine.state_loading import check_shape, load_optimizer, load_tensors
from ...ops.image import compute_clipped_error
from ...rendering import render
from ..base import Perturbation, ProtectionContext, ProtectionMethod
from ..objectives import LossFn, compute_gradient

_FIT2D_TOTAL_STEP_SIZE = 2.5  # budgets: the sum of the step sizes on one image, as is usual for PGD
_REFERENCE_BUDGET_LEVELS = 8  # the budget at which the learning rates apply; they scale linearly with it
_ROTATION_LR_FACTOR = 0.4  # relative to `geometry_lr`
_LOGIT_EPSILON = 1e-6
_ADAM_EPSILON = 1e-15  # as in 3DGS
_BASE_LR_KEY = "full"  # a parameter group's unscaled learning rate; the key is stored in checkpoints


@dataclass(frozen=True)
class AdLiftConfig:
    """The hyperparameters. The paper gives none of them, so they come from `benchmarks/tuning.py`."""

    pgd_step_count: int = 1  # K_p, per view
    pgd_step_size: float = 0.29  # α, as a fraction of the budget η
    fitting_step_count: int = 3  # K_l, per view
    initial_opacity: float = 0.05  # of a safeguard, as a fraction of its original's
    geometry_lr: float = 0.0062  # β for log scales, and for means as a fraction of the median Gaussian's size
    opacity_lr: float = 0.022  # β for opacity logits
    color_lr: float = 0.012  # β for base colors
    fit2d_pgd_step_count: int = 4  # per image
    fit2d_epoch_count: int = 17  # passes of fitting over all the images
    fit2d_lr_scale: float = 0.88  # Fit2D's β, relative to the learning rates above
    warm_start_fraction: float = 0.5  # of the steps that AdLift* spends on Fit2D


def apply_pgd_step(image: Tensor, original: Tensor, loss_fn: LossFn, budget: float, step_size: float) -> Tensor:
    """Take one signed gradient step on `image` [H, W, 3], and project it onto the L∞ ball (eq. 6)."""
    gradient = compute_gradient(loss_fn, image)
    image = image - step_size * gradient.sign()
    return image.clamp(original - budget, original + budget).clamp(0, 1)


def run_image_pgd(
    context: ProtectionContext, camera: Camera, initial_image: Tensor | None, step_count: int, step_size: float
) -> Iterator[Tensor]:
    """Yield the adversarial image [H, W, 3] after each PGD step, from `initial_image` or from the original view."""
    original, alpha = render(context.gaussians, camera)
    loss_fn = context.objective(original, alpha)
    original = original.clamp(0, 1)
    # One level of noise is added, because the untargeted loss has no gradient at the original.
    noise = context.sample_uniform(-1, 1, *original.shape).to(alpha.device) * alpha / 255
    image = original if initial_image is None else initial_image.clamp(0, 1)
    image = image + noise
    for _ in range(step_count):
        image = apply_pgd_step(image, original, loss_fn, context.budget, step_size)
        yield image


class Safeguards:
    """Trainable copies of the Gaussians. They start nearly transparent, because exact copies would compound alpha."""

    def __init__(self, context: ProtectionContext, config: AdLiftConfig) -> None:
        original = context.gaussians
        self._context = context
        opacities = config.initial_opacity * original.opacity_logits.sigmoid()
        copies = replace(original, opacity_logits=opacities.logit(_LOGIT_EPSILON))
        copies = copies.map(lambda tensor: tensor.clone().requires_grad_())
        self._gaussians = replace(copies, sh_rest=original.sh_rest)  # The SH coefficients are not trained.
        self._parameters = {  # The keys and their order are stored in checkpoints.
            "means": copies.means,
            "rotations": copies.quats,
            "log_scales": copies.log_scales,
            "logits": copies.opacity_logits,
            "colours": copies.base_colors,
        }
        median_size = float(original.log_scales.max(1).values.median().exp())
        learning_rates = {
            "means": config.geometry_lr * median_size,
            "rotations": _ROTATION_LR_FACTOR * config.geometry_lr,
            "log_scales": config.geometry_lr,
            "logits": config.opacity_lr,
            "colours": config.color_lr,
        }
        groups = [
            {"params": [parameter], _BASE_LR_KEY: learning_rates[key] * context.budget * 255 / _REFERENCE_BUDGET_LEVELS}
            for key, parameter in self._parameters.items()
        ]
        self._optimizer = torch.optim.Adam(groups, eps=_ADAM_EPSILON, fused=True)
        self.perturbation = Perturbation(added_gaussians=self._gaussians.map(Tensor.detach))

    def render(self, camera: Camera) -> Tensor:
        """Return the image [H, W, 3] of the original Gaussians together with the safeguards."""
        return render(self._context.gaussians.concatenate(self._gaussians), camera)[0]

    def fit(self, camera: Camera, target: Tensor, lr_scale: float = 1) -> None:
        """Take one step of image-to-Gaussian fitting toward `target` [H, W, 3] (eq. 7)."""
        self._optimizer.zero_grad()
        for group in self._optimizer.param_groups:
            group["lr"] = lr_scale * group[_BASE_LR_KEY]
        loss = compute_clipped_error(self.render(camera), target).square().mean()
        loss.backward()
        self._optimizer.step()

    def state_dict(self) -> StateDict:
        return {"optimiser": self._optimizer.state_dict(), **self._parameters}

    def load_state_dict(self, state: StateDict) -> None:
        load_tensors(self._parameters, state)
        load_optimizer(self._optimizer, state["optimiser"])


class _SafeguardPhase(Phase):
    """A phase whose state is that of the context and the safeguards."""

    def __init__(self, context: ProtectionContext, safeguards: Safeguards, config: AdLiftConfig) -> None:
        self._context = context
        self._safeguards = safeguards
        self._config = config

    def state_dict(self) -> StateDict:
        return self._context.state_dict() | self._safeguards.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._context.load_state_dict(state)
        self._safeguards.load_state_dict(state)


class LiftedPgdPhase(_SafeguardPhase):
    """Lifted PGD (Algorithm 1). Each step runs PGD on one new view, and fits the safeguards to the result."""

    name = "lifting"

    def __init__(
        self, context: ProtectionContext, safeguards: Safeguards, config: AdLiftConfig, gradient_count: int
    ) -> None:
        super().__init__(context, safeguards, config)
        self._gradient_count = gradient_count
        self.step_count = math.ceil(gradient_count / config.pgd_step_count)

    def count_iterations(self, step_count: int) -> int:
        return min(step_count * self._config.pgd_step_count, self._gradient_count)

    def step(self, index: int) -> Iterations:
        camera = self._context.camera_sampler.sample_camera()
        pgd_step_count = self.count_iterations(index + 1) - self.count_iterations(index)
        step_size = self._config.pgd_step_size * self._context.budget
        with torch.no_grad():
            initial_image = self._safeguards.render(camera)
        images = run_image_pgd(self._context, camera, initial_image, pgd_step_count, step_size)
        for pgd_step, image in enumerate(images, start=1):
            if pgd_step == pgd_step_count:
                for _ in range(self._config.fitting_step_count):
                    self._safeguards.fit(camera, image)
            yield None


class ImagePgdPhase(_SafeguardPhase):
    """The first half of Fit2D. Each step protects one fixed view as an independent image (eq. 2)."""

    name = "protecting pictures"  # stored in checkpoints

    def __init__(
        self, context: ProtectionContext, safeguards: Safeguards, config: AdLiftConfig, gradient_count: int
    ) -> None:
        super().__init__(context, safeguards, config)
        self.cameras = context.camera_sampler.select_fixed_cameras(
            max(gradient_count // config.fit2d_pgd_step_count, 1)
        )
        self.targets: dict[int, Tensor] = {}  # [H, W, 3] by camera index
        self.step_count = len(self.cameras)
        # These sum to `gradient_count`.
        self._pgd_step_counts = [(gradient_count + index) // self.step_count for index in range(self.step_count)]

    def count_iterations(self, step_count: int) -> int:
        return sum(self._pgd_step_counts[:step_count])

    def step(self, index: int) -> Iterations:
        pgd_step_count = self._pgd_step_counts[index]
        step_size = min(_FIT2D_TOTAL_STEP_SIZE / pgd_step_count, 1) * self._context.budget
        for image in run_image_pgd(self._context, self.cameras[index], None, pgd_step_count, step_size):
            self.targets[index] = image
            yield None

    def state_dict(self) -> StateDict:
        return super().state_dict() | {"targets": self.targets}

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.targets = dict(state["targets"])
        for index, target in self.targets.items():
            check_shape(target, (self.cameras[index].height, self.cameras[index].width, 3))


class ImageFittingPhase(_SafeguardPhase):
    """The second half of Fit2D. Each step is one epoch of fitting the safeguards to the protected images (eq. 3)."""

    name = "fitting"

    def __init__(
        self, context: ProtectionContext, safeguards: Safeguards, config: AdLiftConfig, image_phase: ImagePgdPhase
    ) -> None:
        super().__init__(context, safeguards, config)
        self._image_phase = image_phase
        self.step_count = config.fit2d_epoch_count

    def count_iterations(self, step_count: int) -> int:
        return 0  # The progress bar counts encoder gradients, and this phase computes none.

    def step(self, index: int) -> Iterations:
        cameras = self._image_phase.cameras
        for camera_index in self._context.rng.permutation(len(cameras)):
            target = self._image_phase.targets[camera_index].to(self._context.gaussians.device)
            self._safeguards.fit(cameras[camera_index], target, self._config.fit2d_lr_scale)
            yield None


class _SafeguardMethod(ProtectionMethod):
    """Spends `fit2d_gradient_count` of the encoder gradients on Fit2D, and the rest on lifted PGD."""

    def __init__(self, context: ProtectionContext, config: AdLiftConfig, fit2d_gradient_count: int) -> None:
        safeguards = Safeguards(context, config)
        self.perturbation = safeguards.perturbation
        self._phases: list[Phase] = []
        if fit2d_gradient_count:
            image_phase = ImagePgdPhase(context, safeguards, config, fit2d_gradient_count)
            self._phases += [image_phase, ImageFittingPhase(context, safeguards, config, image_phase)]
        lifted_gradient_count = context.step_count - fit2d_gradient_count
        if lifted_gradient_count:
            self._phases.append(LiftedPgdPhase(context, safeguards, config, lifted_gradient_count))

    @property
    def phases(self) -> list[Phase]:
        return self._phases


class AdLiftMethod(_SafeguardMethod):
    """AdLift: lifted PGD alone."""

    def __init__(self, context: ProtectionContext, config: AdLiftConfig = AdLiftConfig()) -> None:
        super().__init__(context, config, fit2d_gradient_count=0)


class Fit2DMethod(_SafeguardMethod):
    """The paper's Fit2D baseline."""

    def __init__(self, context: ProtectionContext, config: AdLiftConfig = AdLiftConfig()) -> None:
        super().__init__(context, config, fit2d_gradient_count=context.step_count)


class WarmAdLiftMethod(_SafeguardMethod):
    """The paper's AdLift*: lifted PGD with Fit2D as its warm start."""

    def __init__(self, context: ProtectionContext, config: AdLiftConfig = AdLiftConfig()) -> None:
        super().__init__(context, config, fit2d_gradient_count=int(config.warm_start_fraction * context.step_count))
