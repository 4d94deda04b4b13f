"""The image editors that the `editor` setting names, and what they require. docs/models.md cites the sources."""

import ipaddress
import math
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from ..errors import SettingsError

INSTRUCT_PIX2PIX = "instruct-pix2pix"
FLUX2_KLEIN = "flux2-klein"
FLUX_KONTEXT = "flux-kontext"
QWEN_IMAGE_EDIT = "qwen-image-edit"
COMFYUI = "comfyui"

DEFAULT_COMFYUI_URL = "http://127.0.0.1:8188"
_MAX_PORT = 65535
# A URL has no credentials, query or fragment, so that it can be shown and compared.
_URL_PATTERN = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}|\[[\da-f:]+\])(?::(?P<port>\d{1,5}))?"
    r"(?P<path>(?:/[\w~-][\w.~-]*)*)/?",
    re.ASCII | re.IGNORECASE,
)


def _format_size(gigabytes: float) -> str:
    return f"{math.ceil(gigabytes)} GB"


@dataclass(frozen=True, kw_only=True)
class EditorSpec:
    """What every interface can know about an editor without loading it."""

    name: str  # the short name, which all checkpoints of the same pipeline class share
    display_name: str
    repository: str  # on Hugging Face; empty if another program runs the editor
    licence: str = ""  # as a phrase; empty if it is unknown
    is_gated: bool = False  # whether the download needs a Hugging Face account that has accepted the licence
    weights_gb: float = 0  # the size of the download
    memory_gb: float = 0  # the peak of a job, with all weights on one device
    denoising_steps: int = 1
    text_guidance: float = 1.0
    is_fine_tunable: bool = False

    def describe_requirements(self) -> str:
        """Return the size, the memory need and the licence, as sentences."""
        licence = self.licence or "unknown to Splatward, so read its model card"
        text = (
            f"{self.display_name} has about {_format_size(self.weights_gb)} of weights, and needs about"
            f" {_format_size(self.memory_gb)} of memory. Licence: {licence}."
        )
        if self.is_gated:
            text += f" To download it, accept the licence at huggingface.co/{self.repository}, and set HF_TOKEN."
        return text


EDITOR_SPECS = {
    spec.name: spec
    for spec in (
        EditorSpec(
            name=INSTRUCT_PIX2PIX,
            display_name="InstructPix2Pix",
            repository="timbrooks/instruct-pix2pix",
            licence="MIT, within the use restrictions of Stable Diffusion's OpenRAIL-M",
            weights_gb=4,
            memory_gb=14,
            denoising_steps=5,
            text_guidance=7.5,
            is_fine_tunable=True,
        ),
        EditorSpec(
            name=FLUX2_KLEIN,
            display_name="FLUX.2 klein",
            repository="black-forest-labs/FLUX.2-klein-4B",
            licence="Apache-2.0",
            weights_gb=16,
            memory_gb=20,
            denoising_steps=4,
            text_guidance=1.0,
        ),
        EditorSpec(
            name=FLUX_KONTEXT,
            display_name="FLUX.1 Kontext",
            repository="black-forest-labs/FLUX.1-Kontext-dev",
            licence="FLUX.1 [dev] Non-Commercial License, which excludes paid work",
            is_gated=True,
            weights_gb=34,
            memory_gb=38,
            denoising_steps=28,
            text_guidance=2.5,
        ),
        EditorSpec(
            name=QWEN_IMAGE_EDIT,
            display_name="Qwen-Image-Edit",
            repository="Qwen/Qwen-Image-Edit-2511",
            licence="Apache-2.0",
            weights_gb=58,
            memory_gb=62,
            denoising_steps=40,
            text_guidance=4.0,
        ),
        EditorSpec(name=COMFYUI, display_name="ComfyUI", repository=""),
    )
}


def find_editor_spec(editor: str) -> EditorSpec | None:
    """Return the spec whose short name or repository is `editor`. Any other model is identified by the backend."""
    return next((spec for spec in EDITOR_SPECS.values() if editor in (spec.name, spec.repository or spec.name)), None)


def resolve_editor_name(editor: str) -> str:
    """Return the repository of a short name, an empty string for ComfyUI, and any other name unchanged."""
    return EDITOR_SPECS[editor].repository if editor in EDITOR_SPECS else editor


def normalize_comfyui_url(url: str) -> str:
    """Return `url` with a scheme, in lower case up to its path, and without a final slash; or raise a SettingsError."""
    match = _URL_PATTERN.fullmatch(url.strip())
    is_valid = match is not None and 0 < int(match["port"] or _MAX_PORT) <= _MAX_PORT
    if match is not None and match["host"].startswith("["):
        is_valid = is_valid and _parse_address(match["host"].strip("[]")) is not None
    if match is None or not is_valid:
        # The value is not quoted, because it may hold a password.
        raise SettingsError(
            f"The setting comfyui_url must be an http or https URL such as {DEFAULT_COMFYUI_URL}, with no user name,"
            " query or fragment."
        )
    port = f":{int(match['port'])}" if match["port"] else ""
    return f"{match['scheme'] or 'http'}://{match['host']}".lower() + port + match["path"]


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback_url(url: str) -> bool:
    """Return whether the normalized `url` names the machine that requests it."""
    host = urlsplit(url).hostname or ""
    address = _parse_address(host)
    return host == "localhost" if address is None else address.is_loopback


def describe_comfyui_destination(url: str) -> str:
    """Return the sentences that tell a user where the renders go. `url` is normalized."""
    location = "on the machine that runs the job"
    if not is_loopback_url(url):
        location = "over the network" if url.startswith("https:") else "over the network and unencrypted"
    return (
        f"Renders of the unprotected asset go to ComfyUI at {url}, {location}. Anyone who can reach that server can"
        " see them until it restarts."
    )
