"""Inception v3, compared with features that torchvision's implementation computed from the same weights."""

import numpy as np
import torch
from safetensors.torch import save_file

from splatward.models.inception import Inception, load_inception

# The mean of each run of 128 features, from torchvision's `Inception3` on `2 * create_test_image() - 1`.
EXPECTED_FEATURE_MEANS = [
    [3.3830, 3.9329, 3.9841, 4.9320, 5.1032, 4.5326, 4.5037, 5.5144],
    [4.3718, 3.6445, 4.6382, 4.4861, 5.6139, 4.9736, 5.2229, 3.8521],
]


def create_test_image():
    return torch.from_numpy(np.random.RandomState(0).rand(299, 299, 3)).float()


def create_random_state_dict(network):
    """Return weights that depend only on the keys and shapes of `network`. `RandomState` is stable across versions."""
    rng = np.random.RandomState(0)
    state_dict = {}
    for key, tensor in sorted(network.state_dict().items()):
        uniform = torch.from_numpy(rng.rand(tensor.numel())).float().view(tensor.shape)
        if key.endswith("conv.weight"):  # He initialization keeps the activations near unit scale.
            state_dict[key] = (2 * uniform - 1) * (6 / tensor[0].numel()) ** 0.5
        elif key.endswith(("bn.weight", "running_var")):
            state_dict[key] = uniform + 0.5
        else:
            state_dict[key] = (0.2 * uniform - 0.1).to(tensor.dtype)
    return state_dict


def test_features_equal_those_of_torchvision(tmp_path, monkeypatch):
    monkeypatch.setattr("splatward.models.inception.select_model_device", lambda: torch.device("cpu"))
    with torch.device("meta"):
        network = Inception()
    classifier = {"fc.weight": torch.zeros(1, 2048), "AuxLogits.fc.weight": torch.zeros(1, 768)}
    save_file(create_random_state_dict(network) | classifier, tmp_path / "model.safetensors")
    features = load_inception(str(tmp_path))(create_test_image())
    actual = features.view(2, 8, 128).mean(2)
    torch.testing.assert_close(actual, torch.tensor(EXPECTED_FEATURE_MEANS), atol=0, rtol=1e-4)
