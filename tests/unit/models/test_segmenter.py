"""SAM with the patched attention, compared with transformers' own forward pass."""

import torch

from helpers import tiny_models
from splatward.models.sam.segmenter import Segmenter
from splatward.ops.image import IMAGENET_STATISTICS, normalize_image


def create_sam_with_position_embeddings():
    model = tiny_models.create_sam()
    torch.manual_seed(1)
    for name, parameter in model.vision_encoder.named_parameters():
        if "pos" in name:  # These are initialized to zero.
            parameter.data.normal_()
    return model


def test_segmenter_equals_the_transformers_forward_pass():
    image = torch.rand(128, 128, 3, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([[30.0, 20, 90, 110]])
    reference_model = create_sam_with_position_embeddings()
    output = reference_model(
        pixel_values=normalize_image(image, IMAGENET_STATISTICS), input_boxes=boxes[None], multimask_output=False
    )
    expected = torch.nn.functional.interpolate(output.pred_masks[0], (128, 128), mode="bilinear")[:, 0]
    segmenter = Segmenter(create_sam_with_position_embeddings(), torch.device("cpu"), torch.float32)
    actual = segmenter.predict_box_logits(segmenter.embed_image(image), boxes)
    assert torch.allclose(actual, expected, atol=1e-3 * expected.abs().max().item())
