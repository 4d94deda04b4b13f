"""The `independent` method for an editor that can't be fine-tuned: every view is edited on its own."""

from collections.abc import Callable

from torch import Tensor

from ..engine.phase import Iterations, Phase, StateDict
from ..engine.state_loading import check_shape
from .c3editor import EditViews


class IndependentEditingPhase(Phase):
    """Each step edits one view with `edit_view`. The GT view's edit is the GT image."""

    name = "independent edits"

    def __init__(self, views: EditViews, edit_view: Callable[[Tensor], Tensor]) -> None:
        self.edited_images: list[Tensor] = []  # [H, W, 3] each, in view order
        self.step_count = len(views.cameras)
        self._views = views
        self._edit_view = edit_view

    def step(self, index: int) -> Iterations:
        views = self._views
        edited_image = views.gt_image if index == views.gt_view else self._edit_view(views.originals[index])
        self.edited_images.append(edited_image)
        yield edited_image

    def state_dict(self) -> StateDict:
        return {"edits": self.edited_images}

    def load_state_dict(self, state: StateDict) -> None:
        self.edited_images = []
        for index, image in enumerate(state["edits"]):
            original = self._views.originals[index]
            check_shape(image, original.shape)
            self.edited_images.append(image.to(original.device))
