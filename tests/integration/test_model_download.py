"""Model downloads from a mock Hugging Face Hub on the loopback interface, with injected faults."""

import hashlib
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from helpers import tiny_models
from splatward.models.vae_encoder import VaeEncoder, load_encoder
from splatward_core.errors import ModelLoadError

MODEL_NAME = "owner/model"
WEIGHTS_FILENAME = "diffusion_pytorch_model.safetensors"


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        content = self.send_file_headers()
        if not (self.server.hub.drops_weights and self.path.endswith(WEIGHTS_FILENAME)):
            self.wfile.write(content)

    def send_file_headers(self):
        """Send the headers of the requested file, and return its content."""
        content = self.server.hub.files.get(self.path.rpartition("/")[2], b"")
        self.send_response(HTTPStatus.OK if content else HTTPStatus.NOT_FOUND)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *arguments):
        self.server.hub.request_count += 1


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve a tiny VAE to an empty cache, and return the server's mutable state."""
    tiny_models.create_vae(3).save_pretrained(tmp_path / "vae")
    files = {path.name: path.read_bytes() for path in (tmp_path / "vae").iterdir()}
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.hub = SimpleNamespace(files=files, drops_weights=False, request_count=0)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda seconds: None)  # between retries
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()  # A new session reads NO_PROXY.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.hub
        server.shutdown()
    huggingface_hub.close_session()


def load_uncached_encoder():
    return load_encoder.__wrapped__(MODEL_NAME)


def test_downloaded_model_loads_again_without_a_request(hub):
    load_uncached_encoder()
    hub.request_count = 0
    load_uncached_encoder()
    assert hub.request_count == 0


def test_dropped_connection_is_reported_as_a_download_failure(hub):
    hub.drops_weights = True
    with pytest.raises(ModelLoadError, match="could not be fetched") as raised:
        load_uncached_encoder()
    assert raised.value.__cause__ is not None


def test_interrupted_download_is_completed_by_the_next_load(hub):
    hub.drops_weights = True
    with pytest.raises(ModelLoadError):
        load_uncached_encoder()
    hub.drops_weights = False
    assert isinstance(load_uncached_encoder(), VaeEncoder)


def test_unknown_model_is_reported_as_a_download_failure(hub):
    hub.files.clear()
    with pytest.raises(ModelLoadError, match="check the name"):
        load_uncached_encoder()


def test_damaged_weights_are_not_blamed_on_the_connection(hub):
    hub.files[WEIGHTS_FILENAME] = hub.files[WEIGHTS_FILENAME][:1000]
    with pytest.raises(ModelLoadError, match=r"does not hold a VAE.*Hugging Face cache"):
        load_uncached_encoder()
