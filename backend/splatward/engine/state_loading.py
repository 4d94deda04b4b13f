"""Strict building blocks for `load_state_dict`. Each raises ValueError if the saved state does not fit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def check_keys(state: Mapping[Any, Any], expected_keys: Iterable[Any]) -> None:
    """Require `state` to have exactly the `expected_keys`."""
    expected = set(expected_keys)
    missing = sorted(expected - state.keys())
    unexpected = sorted(state.keys() - expected)
    if missing or unexpected:
        raise ValueError(f"The saved state has missing keys {missing} and unexpected keys {unexpected}.")


def check_shape(saved: Any, expected_shape: Sequence[int]) -> None:
    """Require `saved` to be a tensor of `expected_shape`."""
    if not isinstance(saved, Tensor):
        raise ValueError(f"The saved value is a {type(saved).__name__}, and a tensor is expected.")
    if tuple(saved.shape) != tuple(expected_shape):
        raise ValueError(f"The saved tensor has shape {tuple(saved.shape)}, and {tuple(expected_shape)} is expected.")


@torch.no_grad()
def load_tensors(targets: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Copy `state[key]` into each of `targets` in place. Unlike `Tensor.copy_`, this never broadcasts."""
    for key, target in targets.items():
        check_shape(state[key], target.shape)
        target.copy_(state[key])


def load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Restore an Adam or AdamW `optimizer`, and check its moments, whose shapes torch does not check."""
    optimizer.load_state_dict(state)
    for parameter, parameter_state in optimizer.state.items():
        check_keys(parameter_state, ["step", "exp_avg", "exp_avg_sq"])
        check_shape(parameter_state["exp_avg"], parameter.shape)
        check_shape(parameter_state["exp_avg_sq"], parameter.shape)
