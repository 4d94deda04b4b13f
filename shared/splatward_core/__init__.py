"""The code that the Blender add-on and the backend share. It never imports torch or bpy.

The names below are those that the add-on uses, and the most common ones in the backend.
"""

from . import torch_install
from .coroutines import Coroutine, run_blocking, run_in_thread, start_in_thread
from .errors import (
    Cancelled,
    FileFormatError,
    InternalError,
    ModelLoadError,
    ProtocolError,
    SettingsError,
    SplatwardError,
    format_internal_error,
)
from .files import check_output_is_not_input, check_path, create_write_error, hash_path, open_for_reading, write_bytes
from .fingerprints.delivery import describe_fingerprint, write_fingerprinted_copy
from .fingerprints.registry import Registry, parse_recipient_name
from .fingerprints.trace_file import trace_file
from .formats import (
    READABLE_FORMATS,
    UP_AXES,
    WRITABLE_FORMATS,
    get_output_format,
    list_dropped_attributes,
    read_blocks,
    read_columns,
    read_splats,
    write_splats,
)
from .formats.cameras import read_cameras
from .formats.cameras.cameras_json import parse_camera, serialize_camera, write_cameras
from .formats.cameras.png_camera import embed_camera, read_embedded_camera
from .formats.delivery_records import record_delivery
from .formats.mask import read_mask, write_mask
from .formats.mp4_color import tag_as_bt601
from .formats.output_guard import check_output_is_not_scan
from .home import create_home_directory, get_home_directory
from .lazy_rows import LazyRows, list_row_slices, map_in_threads
from .logging_config import configure_logging
from .notices import Notice, NoticeCode, get_notice_code
from .rpc import local_server, pairing
from .rpc.client import Client
from .rpc.connection import ServerUnreachableError
from .rpc.protocol import ProgressCallback, Status, format_duration
from .scene.activated_splats import ActivatedSplats
from .scene.attribute_filter import FilterAttributes, compute_box_mask
from .scene.camera import Camera, create_aspect_ratio_error
from .scene.camera_rig import compute_z_up_rotation, create_automatic_rig, get_camera_notices
from .scene.color_grading import compute_color_matrix, grade_colors
from .scene.color_space import linear_to_srgb, srgb_to_linear
from .scene.columns import Columns, copy_to_columns
from .scene.decimation import decimate_splats
from .scene.delivery import check_deliverable, get_refusal, prepare_for_delivery
from .scene.floaters import find_floaters
from .scene.ground_plane import fit_ground_plane
from .scene.leveling import compute_leveling
from .scene.morton import compute_morton_codes
from .scene.notice_collector import NoticeCollector
from .scene.origin import ZERO_ORIGIN, Origin, format_origin, get_sample_rows, to_origin
from .scene.protection_marker import (
    INTACT_STATES,
    LOST_PROTECTION_NOTICE,
    NOT_COVERED,
    Marker,
    ProtectionState,
    check_not_protected,
    get_marker,
    get_protection_state,
    get_stored_grade,
    mark_changed,
)
from .scene.spherical_harmonics import MAX_SH_DEGREE, SH_C0, count_sh_rest_coefficients, evaluate_sh_rest_basis
from .scene.splats import (
    POSITION_COLUMNS,
    RGB_COLUMNS,
    ROTATION_COLUMNS,
    SCALE_COLUMNS,
    SH_DC_COLUMNS,
    Splats,
    create_record_array,
    list_sh_rest_columns,
)
from .scene.transform_estimation import apply_vertex_transforms, estimate_global_transform, estimate_piecewise_affine
from .scene.transforms import quats_to_matrices, transform_splats
from .scene.turntable import Turntable, plan_turntable
from .settings.base import Settings, SettingSpec
from .settings.clean import ColorGradeSettings, DecimateSettings, FilterSettings, FloaterSettings
from .settings.deliver import DeliverSettings
from .settings.edit import (
    MAX_CLICK_COUNT,
    CandidatesSettings,
    DeleteSettings,
    EditSettings,
    RecolorSettings,
    SelectionSettings,
)
from .settings.editor_families import EDITOR_FAMILIES, select_editor_families
from .settings.evaluate import EvaluateSettings
from .settings.protect import PreviewSettings, ProtectSettings
from .settings.registry import (
    ASSET_FILE_NAME,
    GT_IMAGE_ROLES,
    JOB_SPECS,
    MASK_FILE_NAME,
    PRIVATE_REPORT_FILE_NAME,
    JobSpec,
)
from .settings.render import RenderSettings
from .version import __version__

__all__ = [
    "ASSET_FILE_NAME",
    "EDITOR_FAMILIES",
    "GT_IMAGE_ROLES",
    "INTACT_STATES",
    "JOB_SPECS",
    "LOST_PROTECTION_NOTICE",
    "MASK_FILE_NAME",
    "MAX_CLICK_COUNT",
    "MAX_SH_DEGREE",
    "NOT_COVERED",
    "POSITION_COLUMNS",
    "PRIVATE_REPORT_FILE_NAME",
    "READABLE_FORMATS",
    "RGB_COLUMNS",
    "ROTATION_COLUMNS",
    "SCALE_COLUMNS",
    "SH_C0",
    "SH_DC_COLUMNS",
    "UP_AXES",
    "WRITABLE_FORMATS",
    "ZERO_ORIGIN",
    "ActivatedSplats",
    "Camera",
    "Cancelled",
    "CandidatesSettings",
    "Client",
    "ColorGradeSettings",
    "Columns",
    "Coroutine",
    "DecimateSettings",
    "DeleteSettings",
    "DeliverSettings",
    "EditSettings",
    "EvaluateSettings",
    "FileFormatError",
    "FilterAttributes",
    "FilterSettings",
    "FloaterSettings",
    "InternalError",
    "JobSpec",
    "LazyRows",
    "Marker",
    "ModelLoadError",
    "Notice",
    "NoticeCode",
    "NoticeCollector",
    "Origin",
    "PreviewSettings",
    "ProgressCallback",
    "ProtectSettings",
    "ProtectionState",
    "ProtocolError",
    "RecolorSettings",
    "Registry",
    "RenderSettings",
    "SelectionSettings",
    "ServerUnreachableError",
    "SettingSpec",
    "Settings",
    "SettingsError",
    "Splats",
    "SplatwardError",
    "Status",
    "Turntable",
    "__version__",
    "apply_vertex_transforms",
    "check_deliverable",
    "check_not_protected",
    "check_output_is_not_input",
    "check_output_is_not_scan",
    "check_path",
    "compute_box_mask",
    "compute_color_matrix",
    "compute_leveling",
    "compute_morton_codes",
    "compute_z_up_rotation",
    "configure_logging",
    "copy_to_columns",
    "count_sh_rest_coefficients",
    "create_aspect_ratio_error",
    "create_automatic_rig",
    "create_home_directory",
    "create_record_array",
    "create_write_error",
    "decimate_splats",
    "describe_fingerprint",
    "embed_camera",
    "estimate_global_transform",
    "estimate_piecewise_affine",
    "evaluate_sh_rest_basis",
    "find_floaters",
    "fit_ground_plane",
    "format_duration",
    "format_internal_error",
    "format_origin",
    "get_camera_notices",
    "get_home_directory",
    "get_marker",
    "get_notice_code",
    "get_output_format",
    "get_protection_state",
    "get_refusal",
    "get_sample_rows",
    "get_stored_grade",
    "grade_colors",
    "hash_path",
    "linear_to_srgb",
    "list_dropped_attributes",
    "list_row_slices",
    "list_sh_rest_columns",
    "local_server",
    "map_in_threads",
    "mark_changed",
    "open_for_reading",
    "pairing",
    "parse_camera",
    "parse_recipient_name",
    "plan_turntable",
    "prepare_for_delivery",
    "quats_to_matrices",
    "read_blocks",
    "read_cameras",
    "read_columns",
    "read_embedded_camera",
    "read_mask",
    "read_splats",
    "record_delivery",
    "run_blocking",
    "run_in_thread",
    "select_editor_families",
    "serialize_camera",
    "srgb_to_linear",
    "start_in_thread",
    "tag_as_bt601",
    "to_origin",
    "torch_install",
    "trace_file",
    "transform_splats",
    "write_bytes",
    "write_cameras",
    "write_fingerprinted_copy",
    "write_mask",
    "write_splats",
]
