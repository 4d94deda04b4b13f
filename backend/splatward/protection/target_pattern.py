"""The default target of the targeted objective.

AdLift does not name its target. The code of Diff-Protect (Xue et al. 2024) uses that of Mist (Liang and Wu 2023) for
the same loss: rows of white lettering on black, with strokes of about 12 px. This pattern is of that kind.
"""

import numpy as np
import torch
from torch import Tensor

# Sizes are in pixels, and each range excludes its end.
_PATTERN_SIZE = 128
_ROW_PITCH = 32
_BLOCK_WIDTH_RANGE = (8, 27)
_BLOCK_HEIGHT_RANGE = (8, 19)
_GAP_WIDTH_RANGE = (5, 15)


def create_target_pattern() -> Tensor:
    """Return a square image [S, S, 3] with rows of white blocks on black. It is the same on every call."""
    rng = np.random.default_rng(0)
    pattern = torch.zeros(_PATTERN_SIZE, _PATTERN_SIZE, 3)
    for top in range(_ROW_PITCH // 4, _PATTERN_SIZE, _ROW_PITCH):
        left = 0
        while left < _PATTERN_SIZE:
            width = int(rng.integers(*_BLOCK_WIDTH_RANGE))
            height = int(rng.integers(*_BLOCK_HEIGHT_RANGE))
            pattern[top : top + height, left : left + width] = 1
            left += width + int(rng.integers(*_GAP_WIDTH_RANGE))
    return pattern
