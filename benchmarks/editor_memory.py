"""Time and peak memory of one fine-tuning iteration, on random weights of InstructPix2Pix's true size."""

import argparse
import resource
import time

import torch

from splatward.engine.device import select_model_device, select_model_dtype
from splatward.models.editors import SamplingConfig
from splatward.models.editors.instruct_pix2pix import InstructPix2PixEditor
from splatward.models.vgg import compute_feature_distance, load_vgg
from splatward_core import EditSettings

from .timing import MAX_RSS_UNIT_BYTES
from .true_size import EMBEDDING_SIZE, TOKEN_COUNT, create_random_pipeline

GUIDANCE_BRANCH_COUNT = 3
PERCEPTUAL_TARGET_COUNT = 3
LORA_RANK = 4
LORA_SEED = 0
LEARNING_RATE = 1e-4


def get_peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAX_RSS_UNIT_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resolution", type=int, default=512)
    resolution = parser.parse_args().resolution
    device = select_model_device()
    dtype = select_model_dtype(device)
    editor = InstructPix2PixEditor(create_random_pipeline(device, dtype), device, dtype)
    vgg = load_vgg(EditSettings.perceptual)
    image = torch.rand(resolution, resolution, 3, device=device)
    prompt_embeds = torch.randn(GUIDANCE_BRANCH_COUNT, TOKEN_COUNT, EMBEDDING_SIZE).to(device, dtype)
    config = SamplingConfig.from_settings(EditSettings(), editor.spec)
    image_latents = editor.encode_image(image)
    target_features = [vgg(image) for _ in range(PERCEPTUAL_TARGET_COUNT)]
    with editor.attach_lora_adapters(["lora_gt", "lora_mv"], LORA_RANK, LORA_SEED) as adapters:
        optimizer = torch.optim.AdamW([parameter.requires_grad_() for parameter in adapters["lora_mv"]], LEARNING_RATE)
        start_time = time.perf_counter()
        edited_image = editor.sample(image_latents, prompt_embeds, image.shape, config, torch.Generator())
        features = vgg(edited_image)
        perceptual_loss = sum(compute_feature_distance(features, target) for target in target_features)
        loss = (edited_image - image).abs().mean() + perceptual_loss
        loss.backward()
        optimizer.step()
        print(f"loss {loss.item():.2f}, {time.perf_counter() - start_time:.0f} s on {device} in {dtype}")
    print(f"{editor.unet.num_parameters() / 1e6:.0f}M parameters; peak {get_peak_memory_bytes(device) / 2**30:.1f} GB")


if __name__ == "__main__":
    main()
