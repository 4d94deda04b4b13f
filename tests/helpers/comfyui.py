"""A mock of ComfyUI's HTTP API with a few of its model-free nodes, and workflows of those nodes.

With SPLATWARD_TEST_COMFYUI_URL set, the tests of the `comfyui_url` fixture run on that real ComfyUI instead. That is
how this mock is checked.
"""

import contextlib
import email
import io
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import numpy as np

_BLUR_SECONDS = 0.1


def create_node(class_type, title="", **inputs):
    return {"class_type": class_type, "_meta": {"title": title or class_type}, "inputs": inputs}


def create_workflow(*nodes):
    """Return a workflow that passes the view through `nodes`. Node "0" loads it, and node "out" is the output."""
    workflow = {"0": create_node("LoadImage", "Splatward Image", image="example.png")}
    for index, node in enumerate(nodes):
        input_name = {"ImageBlend": "image1", "TextOverlay": "images", "MaskToImage": "mask"}.get(node["class_type"])
        workflow[str(index + 1)] = node | {"inputs": node["inputs"] | {input_name or "image": [str(index), 0]}}
    return workflow | {"out": create_node("PreviewImage", "Splatward Output", images=[str(len(nodes)), 0])}


def create_slow_workflow():
    """Return a workflow that runs for many seconds, and can be interrupted between its nodes."""
    return create_workflow(*[create_node("ImageBlur", blur_radius=31, sigma=1.0)] * 150)


def write_workflow(workflow, path):
    path.write_text(json.dumps(workflow))
    return path


def _blur_image(image, **_):
    time.sleep(_BLUR_SECONDS)
    return image


def _add_noise(image, seed, strength):
    return (image + strength * np.random.default_rng(seed).normal(size=image.shape)).clip(0, 1)


# Each maps a node's inputs to its image [H, W, 3]. Those that tests do not measure return their input.
_NODE_FUNCTIONS = {
    "ImageAddNoise": _add_noise,
    "ImageBlend": lambda image1, image2, blend_factor, **_: image1 + blend_factor * (image2 - image1),
    "ImageBlur": _blur_image,
    "ImageInvert": lambda image: 1 - image,
    "ImageScale": lambda image, width, height, **_: image[
        np.arange(height)[:, None] * image.shape[0] // height, np.arange(width) * image.shape[1] // width
    ],
    "ImageToMask": lambda image, channel: image[..., ["red", "green", "blue", "alpha"].index(channel)],
    "MaskToImage": lambda mask: mask[..., None].repeat(3, -1),
    "PreviewImage": lambda images: images,
    "TextOverlay": lambda images, **_: images,
}


class MockComfyUi(ThreadingHTTPServer):
    """Runs each prompt in a thread. `requests` lists the method and the path of every request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.responses = {}  # the status, body and headers to send instead of the usual ones, by path
        self.files = {}
        self.queue = {}
        self.history = {}
        self.cancelled_ids = set()

    def submit_prompt(self, request):
        nodes, job_id = request["prompt"], request["prompt_id"]
        for node_id, node in nodes.items():
            class_type = node["class_type"]
            if class_type not in (*_NODE_FUNCTIONS, "LoadImage"):
                message = f"Node '{node['_meta']['title']}' not found. The custom node may not be installed."
                return 400, {"error": {"message": message, "details": f"Node ID '#{node_id}'"}, "node_errors": {}}
            if node["inputs"].get("blur_radius") == 0:
                errors = [{"message": "Value 0 smaller than min of 1", "details": "blur_radius"}]
                node_errors = {node_id: {"class_type": class_type, "errors": errors}}
                return 400, {"error": {"message": "Prompt outputs failed validation"}, "node_errors": node_errors}
        self.queue[job_id] = [len(self.history), job_id, nodes, {}, request["partial_execution_targets"]]
        threading.Thread(target=self._run_prompt, args=(job_id, nodes), daemon=True).start()
        return 200, {"prompt_id": job_id, "node_errors": {}}

    def _run_prompt(self, job_id, nodes):
        from PIL import Image  # In Blender, it exists only once the add-on is installed.

        (output_id,) = self.queue[job_id][-1]
        details = {}

        def evaluate_node(node_id):
            node = nodes[node_id]
            if node["class_type"] == "LoadImage":
                return np.array(Image.open(io.BytesIO(self.files[node["inputs"]["image"]]))) / 255
            inputs = dict(node["inputs"])
            for name, value in inputs.items():
                if isinstance(value, list):
                    inputs[name] = evaluate_node(value[0])
            details.update(node_id=node_id, node_type=node["class_type"])
            if job_id in self.cancelled_ids:
                raise InterruptedError
            return _NODE_FUNCTIONS[node["class_type"]](**inputs)

        outputs = {}
        try:
            stream = io.BytesIO()
            Image.fromarray((255 * evaluate_node(output_id)).round().astype(np.uint8)).save(stream, "PNG")
            self.files[f"{job_id}.png [temp]"] = stream.getvalue()
            outputs[output_id] = {"images": [{"filename": f"{job_id}.png", "subfolder": "", "type": "temp"}]}
            message = ["execution_success", {}]
        except InterruptedError:
            message = ["execution_interrupted", details]
        except IndexError as error:
            message = ["execution_error", details | {"exception_type": "IndexError", "exception_message": str(error)}]
        status = {"status_str": "success" if outputs else "error", "messages": [["execution_start", {}], message]}
        self.history[job_id] = {"prompt": self.queue[job_id], "outputs": outputs, "status": status}
        del self.queue[job_id]

    def store_upload(self, content_type, body):
        message = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
        parts = {part.get_param("name", header="content-disposition"): part for part in message.get_payload()}
        record = {"name": parts["image"].get_filename(), "subfolder": "", "type": parts["type"].get_payload()}
        self.files[f"{record['name']} [{record['type']}]"] = parts["image"].get_payload(decode=True)
        return 200, record


class _RequestHandler(BaseHTTPRequestHandler):
    def _route_request(self, body):
        server = self.server
        url = urlsplit(self.path)
        if url.path in server.responses:
            return server.responses[url.path]
        match self.command, url.path.split("/")[1:]:
            case "GET", ["object_info", class_type]:
                return 200, {class_type: {"api_node": False}} if class_type in _NODE_FUNCTIONS else {}
            case "POST", ["upload", "image"]:
                return server.store_upload(self.headers["Content-Type"], body)
            case "POST", ["prompt"]:
                return server.submit_prompt(json.loads(body))
            case "GET", ["queue"]:
                return 200, {"queue_running": list(server.queue.values()), "queue_pending": []}
            case "GET", ["history"]:
                return 200, dict(server.history)
            case "GET", ["history", job_id]:
                return 200, {job_id: server.history[job_id]} if job_id in server.history else {}
            case "GET", ["view"]:
                query = parse_qs(url.query)
                return 200, server.files[f"{query['filename'][0]} [{query['type'][0]}]"]
            case "POST", ["api", "jobs", job_id, "cancel"]:
                server.cancelled_ids.add(job_id)
                return 200, {"cancelled": job_id in server.queue}
        return 404, b""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        status, content, *headers = self._route_request(body)
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def run_mock_comfyui():
    """Serve a `MockComfyUi` on a free loopback port for the duration of the block."""
    with MockComfyUi() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.cancelled_ids.update(server.queue)
            server.shutdown()
