"""Check Protection, and the operators on its report."""

from bpy import props
from bpy.types import Context, Object, OperatorProperties
from bpy_extras.io_utils import ExportHelper

from .. import core, properties
from ..client import editor_inputs, job_io, job_runner
from ..client.job_runner import JobRequest
from ..data import asset
from ..data.mesh_storage import is_asset
from ..data.snapshot import DeferredSnapshot
from ..properties import ARGUMENT_OPTIONS
from ..runtime.state import runtime_state
from .base import NO_UNDO, AssetOperator, JobOperator, Operator, to_absolute_path


@properties.add_setting_properties(core.EvaluateSettings)
class SPLATWARD_OT_check_protection(JobOperator, AssetOperator):
    """Compare the active asset with its original: how visible and how strong its protection is, and what removes it"""

    bl_idname = "splatward.check_protection"
    bl_label = "Check Protection"

    original: props.StringProperty(
        description="The name of the unprotected object to compare the active asset with", options=ARGUMENT_OPTIONS
    )
    prompts: props.StringProperty(
        description="The path of a text file with one editing instruction on each line", options=ARGUMENT_OPTIONS
    )
    directory: props.StringProperty(description="The directory to save the report in", options=ARGUMENT_OPTIONS)

    @classmethod
    def description(cls, context: Context, arguments: OperatorProperties) -> str:
        if arguments.full:
            return (
                "Check the protection on whole views too, and against SAM, a refit and diffusion models. This is slow,"
                " and downloads several GB"
            )
        return ""

    def _find_original(self, context: Context, asset_object: Object) -> Object:
        if self.original:
            original = context.scene.objects.get(self.original)
        else:
            original = asset.find_comparison_original(context, asset_object)
        if original is None or not is_asset(original):
            raise core.SplatwardError(
                f"There is no original to compare {asset_object.name} with: choose it in the Check panel."
            )
        return original

    def _resolve_settings(self, context: Context) -> core.EvaluateSettings:
        overrides = properties.get_measurement_overrides(context, self)
        return properties.resolve_settings(core.EvaluateSettings, self, context.scene.splatward.check, **overrides)

    def start_job(self, context: Context, *, blocking: bool) -> None:
        asset_object = context.active_object
        panel_settings = context.scene.splatward.check
        original = self._find_original(context, asset_object)
        settings = self._resolve_settings(context)
        asset.exit_edit_mode(asset_object)

        inputs = job_io.collect_scene_inputs(context, original)
        inputs["changed"] = DeferredSnapshot(context, asset_object)
        if panel_settings.second_copy not in (None, asset_object, original):
            inputs["second_copy"] = DeferredSnapshot(context, panel_settings.second_copy)
        inputs |= editor_inputs.collect_workflow_input(settings, self, panel_settings)
        if self.prompts:
            inputs["prompts"] = job_io.read_file(self.prompts)
        elif panel_settings.prompt.strip():
            inputs["prompts"] = panel_settings.prompt.encode()

        input_names = {"scene": original.name, "changed": asset_object.name}
        request = JobRequest("evaluate", settings, inputs, asset_object.name, input_names)
        save_report = job_io.create_report_handler(asset_object.name, self.directory, open_in_browser=not blocking)
        job_runner.run_job(request, save_report, blocking=blocking)


class _ReportOperator(Operator):
    """An operator on the latest report."""

    bl_options = NO_UNDO

    @classmethod
    def poll(cls, context: Context) -> bool:
        cls.poll_message_set("Run Check Protection first")
        return runtime_state.report is not None


class SPLATWARD_OT_open_report(_ReportOperator):
    """Open the report of Check Protection in your browser. It shows the unprotected original, so keep it private"""

    bl_idname = "splatward.open_report"
    bl_label = "Open Report"

    def run(self, context: Context) -> None:
        if runtime_state.report:
            job_io.open_report(runtime_state.report)


class SPLATWARD_OT_save_shareable_report(_ReportOperator, ExportHelper):
    """Save a version of the report of Check Protection that shows nothing of the unprotected original"""

    bl_idname = "splatward.save_shareable_report"
    bl_label = "Save Report to Share"
    filename_ext = ".html"

    filter_glob: props.StringProperty(default="*.html", options={"HIDDEN"})

    def run(self, context: Context) -> None:
        if runtime_state.report:
            source_path = runtime_state.report.directory / core.registry.SHAREABLE_REPORT_FILE_NAME
            core.write_bytes(to_absolute_path(self.filepath), job_io.read_file(str(source_path)))


CLASSES = (SPLATWARD_OT_check_protection, SPLATWARD_OT_open_report, SPLATWARD_OT_save_shareable_report)
