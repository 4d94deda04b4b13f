"""The fuzzer's targets: a valid input of each file format and message, and the function that reads it."""

import hashlib
import json
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import splatward_core as core
from splatward.batching.manifest import MANIFEST_NAME, BatchManifest, ProtectionInfo
from splatward.server.asset_store import AssetStore
from splatward.server.client_registry import ClientRegistry
from splatward.server.config import ServerConfig
from splatward.server.handlers import RequestHandler
from splatward.server.job_queue import JobQueue
from splatward_core.formats.delivery_records import record_digest
from splatward_core.formats.prompts import read_prompts
from splatward_core.rpc import protocol
from splatward_core.settings.registry import JOB_SPECS

from . import producers
from .scenes import DATASET_DIRECTORY, create_ball_columns, encode_ply, get_positions, move_to_map

_GAUSSIAN_COUNT = 6
_JOB_ID_PLACEHOLDER = "JOB_ID"
_ABSENT_ASSET_ID = "1" * 64
_MAX_QUEUED_JOB_COUNT = 20


class FuzzTarget(NamedTuple):
    name: str  # its extension selects the mutations
    data: bytes  # a valid input
    read: Callable[[bytes], object]
    may_refuse_data: bool = False  # whether the valid input gets an error reply too


def _create_file_target(path, data, read_path, name=None):
    """Write `data` to `path`, and return a target that replaces the file only while `read_path(path)` runs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)

    def read(mutated_data):
        path.write_bytes(mutated_data)
        try:
            read_path(path)
        finally:
            path.write_bytes(data)

    return FuzzTarget(name or f"{path.parent.name}/{path.name}", data, read)


def _read_and_use_scene(path):
    splats = core.read_splats(path)
    splats.list_notices()
    splats.compute_filtered_scales_and_logits()
    splats.with_local_origin()
    core.get_protection_state(splats)
    for property_name in ("up", "base_colors", "sh_rest"):
        getattr(splats, property_name)


def _convert_ply(ply_data, directory, format_name):
    (directory / "source.ply").write_bytes(ply_data)
    output_path = directory / f"converted.{format_name}"
    core.write_splats(core.read_splats(directory / "source.ply"), output_path)
    return output_path.read_bytes()


def _create_scene_files(directory):
    """Return the bytes of a valid scene in each variant of each format, by file name."""
    columns = create_ball_columns(_GAUSSIAN_COUNT)
    face_element = b"element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    blender_columns = create_ball_columns(20)
    points = np.eye(3)
    axes_record = struct.pack("<3I", 0xADBE0003, 4, 8)
    spz_extension = {"KHR_gaussian_splatting_compression_spz_2": {"bufferView": 0}}
    files = {
        "ascii.ply": encode_ply(columns, ["Vertical axis: z"], "ascii"),
        "big_endian.ply": encode_ply(columns, ["Vertical axis: z"], "binary_big_endian"),
        "faces.ply": encode_ply(columns).replace(b"end_header\n", face_element) + struct.pack("<Bi", 1, 0),
        "ascii_faces.ply": encode_ply(columns, form="ascii").replace(b"end_header\n", face_element) + b"3 0 1 2\n",
        "map.ply": encode_ply(move_to_map(columns), ["Vertical axis: 0.48 0.6 0.64"]),
        "sh4.ply": encode_ply(create_ball_columns(_GAUSSIAN_COUNT, degree=4)),
        "blender.ply": producers.make_stock_blender_ply(blender_columns, get_positions(blender_columns)),
        "plain.glb": producers.make_splat_glb(),
        "indexed.glb": producers.make_indexed_glb(),
        "first_draft.glb": producers.make_spz_glb(
            producers.make_spz(points), {"KHR_spz_gaussian_splats_compression": {"bufferView": 0}}
        ),
        "spz.glb": producers.make_spz_glb(
            producers.make_spz(points), {producers.GLTF_SPLAT_EXTENSION: {"extensions": spz_extension}}
        ),
        "lod.spz": producers.make_lod_spz(),
        "uncompressed.spz": producers.make_spz(points, flags=2, tail=axes_record, gzipped=False),
        "version_1.spz": producers.make_spz_version_1(points),
        "version_4.spz": producers.make_spz_version_4(points),
        "version_1.sog": producers.make_zip(producers.make_sog_files(points, 1), zipfile.ZIP_DEFLATED),
        "version_3.sog": producers.make_zip(producers.make_sog_files(points, 3)),
    }
    files |= {f"level_{level}.ksplat": producers.make_ksplat(level) for level in range(3)}
    files |= {f"map.{name}": _convert_ply(files["map.ply"], directory, name) for name in ("sog", "compressed.ply")}
    antialiased_ply = encode_ply(columns, ["SplatRenderMode: mip"])
    for format_name in ("compressed.ply", "sog", "spz", "splat", "glb"):
        files[f"written.{format_name}"] = _convert_ply(antialiased_ply, directory, format_name)
    return files | {path.name: path.read_bytes() for path in DATASET_DIRECTORY.glob("formats/yashica_v4.spz")}


def create_scene_targets(directory):
    """Return a target for each variant of each scene format."""
    files = _create_scene_files(directory)
    streamed_directory = producers.write_streamed_sog(
        directory / "streamed", environment="env/meta.json", model="antialiased", comments=["a comment"]
    )
    streamed_files = {
        path.relative_to(streamed_directory).as_posix(): path.read_bytes()
        for path in sorted(streamed_directory.rglob("*.*"))
    }
    files["streamed.sog"] = producers.make_zip(streamed_files)
    targets = [
        _create_file_target(directory / "scenes" / name, data, _read_and_use_scene) for name, data in files.items()
    ]
    for name in ("lod-meta.json", "0_0/meta.json", "0_0/means_l.png"):
        path = streamed_directory / name
        targets.append(_create_file_target(path, path.read_bytes(), lambda _: _read_and_use_scene(streamed_directory)))
    return targets


def create_camera_targets(directory):
    """Return a target for each file of each camera format."""
    camera = core.Camera.from_look_at(np.ones(3), np.zeros(3), np.eye(3)[2])
    frame = {"file_path": "./photo", "transform_matrix": np.eye(4).tolist()}
    nerf_transforms = {"camera_angle_x": 0.7, "camera_angle_y": 0.6, "frames": [frame]}
    intrinsics = {"camera_model": "OPENCV", "fl_x": 50, "fl_y": 50, "cx": 32, "cy": 24}
    applied_fields = {"applied_transform": np.eye(4)[:3].tolist(), "applied_scale": 2}
    documents = {
        "inria/cameras.json": [core.serialize_camera(camera)],
        "nerf/transforms.json": nerf_transforms,
        "nerfstudio/transforms.json": intrinsics | applied_fields | {"frames": [frame | {"w": 64, "h": 48}]},
        "nerfstudio/dataparser_transforms.json": {"transform": np.eye(4)[:3].tolist(), "scale": 0.5},
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    files |= {
        "nerf/photo.png": producers.make_png(np.zeros((4, 6, 3))),
        "colmap_text/cameras.txt": b"# a comment\n1 PINHOLE 64 48 50 50 32 24\n",
        "colmap_text/images.txt": b"1 1 0 0 0 0 0 3 1 a.jpg\n1.5 2.5 -1\n",
        "colmap_binary/cameras.bin": struct.pack("<QIiQQ4d", 1, 1, 1, 64, 48, 50, 50, 32, 24),
        "colmap_binary/images.bin": struct.pack("<QI7dI6sQ24x", 1, 1, 1, 0, 0, 0, 0, 0, 3, 1, b"a.jpg\0", 1),
    }
    return [
        _create_file_target(directory / name, data, lambda path: core.read_cameras(path.parent))
        for name, data in files.items()
    ]


def _create_auxiliary_file_targets(directory):
    """Return the targets of a mask, a prompt list, a batch manifest and a delivery record."""
    directory.mkdir()
    mask_path = directory / "mask.npy"
    core.write_mask(np.ones(_GAUSSIAN_COUNT, bool), mask_path)
    prompts = b"make it gold\ta statue\ta gold statue\nadd snow\n"
    scene_path = directory / "delivered.spz"
    scene_path.write_bytes(producers.make_spz([[1, 2, 3]]))
    manifest_path = directory / MANIFEST_NAME
    protection_info = ProtectionInfo("order", "identifier", None, {"flip": 0.1})
    BatchManifest(directory).add_entry(protection_info, Path("a.ply"), Path(scene_path.name), scene_path)
    digest = hashlib.sha256(scene_path.read_bytes()).hexdigest()
    record_digest(digest, core.Marker("protected", "strong"), scene_path)
    record_path = core.get_home_directory() / "deliveries" / f"{digest}.json"
    return [
        _create_file_target(mask_path, mask_path.read_bytes(), lambda path: core.read_mask(path, _GAUSSIAN_COUNT)),
        _create_file_target(directory / "prompts.txt", prompts, read_prompts),
        _create_file_target(manifest_path, manifest_path.read_bytes(), lambda path: BatchManifest(path.parent)),
        _create_file_target(
            record_path, record_path.read_bytes(), lambda _: _read_and_use_scene(scene_path), "delivery record.json"
        ),
    ]


def _encode_request(request):
    return protocol.encode_message(request | {"number": 1})[0]


class _InProcessServer:
    """A request handler without a socket or a worker, whose local client always has an asset and a queued job."""

    def __init__(self, directory):
        for name in ("assets", "jobs"):
            (directory / name).mkdir(parents=True)
        registry = ClientRegistry()
        self._client_id = registry.local_client_id
        self._store = AssetStore(directory / "assets")
        self._queue = JobQueue(directory / "jobs", self._store)
        self._handler = RequestHandler(registry, self._store, self._queue, ServerConfig())
        self.pairing_code = registry.create_pairing_code("tcp://127.0.0.1:1")  # it is only encoded and decoded
        (self._code_id,) = registry.list_clients()
        self._code_record_path = core.get_home_directory() / "clients" / f"{self._code_id}.json"
        self._unused_code_record = self._code_record_path.read_bytes()
        self._scene = encode_ply(create_ball_columns(_GAUSSIAN_COUNT))
        self._asset_id = hashlib.sha256(self._scene).hexdigest()
        self._upload_request = {"op": "upload", "asset": self._asset_id, "offset": 0, "size": len(self._scene)}

    def _create_submit_request(self, job_name):
        settings = {spec.name: spec.default for spec in JOB_SPECS[job_name].settings_class.list_specs()}
        inputs = {"scene": {"asset": self._asset_id, "name": "a.ply"}}
        return {"op": "submit", "kind": job_name, "label": "a", "inputs": inputs, "settings": settings}

    def list_requests(self):
        """List a well-formed request of each operation and each job."""
        return [
            self._upload_request,
            self._upload_request | {"asset": _ABSENT_ASSET_ID},
            {"op": "jobs"},
            {"op": "forget", "asset": _ABSENT_ASSET_ID},
            *({"op": operation, "job": _JOB_ID_PLACEHOLDER} for operation in ("cancel", "collected", "forget")),
            {"op": "status", "job": _JOB_ID_PLACEHOLDER, "previews": 0},
            {"op": "download", "job": _JOB_ID_PLACEHOLDER, "file": "result.ply", "offset": 0, "most": 9},
            *map(self._create_submit_request, JOB_SPECS),
        ]

    def _send(self, client_id, data, raw=b""):
        reply, _ = protocol.decode_message(self._handler.handle_request(client_id, [data, raw]))
        assert not reply.get("is_internal_error"), reply["error"]
        if "error" in reply:
            raise core.SplatwardError(reply["error"])

    def _get_job_id(self):
        """Return the id of a job, after resetting the client's data if earlier requests emptied or filled it."""
        job_count = len(self._queue.list_jobs(self._client_id))
        if not 0 < job_count < _MAX_QUEUED_JOB_COUNT or not self._store.has_asset(self._client_id, self._asset_id):
            self._send(self._client_id, _encode_request({"op": "forget", "everything": True}))
            self._send(self._client_id, _encode_request(self._upload_request), self._scene)
            self._send(self._client_id, _encode_request(self._create_submit_request("protect")))
        return self._queue.list_jobs(self._client_id)[0].id

    def send_request(self, operation, data):
        """Send the mutation `data` of a request whose operation was `operation`."""
        data = data.replace(_JOB_ID_PLACEHOLDER.encode(), self._get_job_id().encode())
        self._send(self._client_id, data, self._scene if operation == "upload" else b"")

    def send_pairing_request(self, data):
        """Send `data` with the key of a pairing code that has not been used."""
        self._code_record_path.write_bytes(self._unused_code_record)
        self._send(self._code_id, data)


def _create_message_targets(directory):
    """Return the targets of the server's requests, of a status reply and of a pairing code."""
    server = _InProcessServer(directory)
    targets = [
        FuzzTarget(
            f"request {index} ({request['op']}).json",
            _encode_request(request),
            partial(server.send_request, request["op"]),
            may_refuse_data=True,
        )
        for index, request in enumerate(server.list_requests())
    ]
    pairing_request = _encode_request({"op": "pair", "key": "k" * 40, "name": "Ann"})
    status = protocol.encode_message(core.Status(files={"a": 1}, notices=["b"]).to_message())[0]
    return [
        *targets,
        FuzzTarget("pairing request.json", pairing_request, server.send_pairing_request),
        FuzzTarget("status.json", status, lambda data: core.Status.from_message(protocol.decode_message([data])[0])),
        FuzzTarget(
            "pairing code",
            server.pairing_code.encode(),
            lambda data: core.pairing.decode_pairing_code(data.decode("latin-1")),
        ),
    ]


def create_targets(directory):
    """Return every target, with its files under `directory` and SPLATWARD_HOME."""
    return [
        *create_scene_targets(directory),
        *create_camera_targets(directory),
        *_create_auxiliary_file_targets(directory / "auxiliary"),
        *_create_message_targets(directory / "server"),
    ]
