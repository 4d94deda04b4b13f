"""A ComfyUI workflow in API format. Splatward finds its inputs and its output by the titles of their nodes."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import FileFormatError
from ..files import PathLike, open_for_reading

IMAGE_TITLE = "Splatward Image"
REFERENCE_TITLE = "Splatward Reference"
PROMPT_TITLE = "Splatward Prompt"
SEED_TITLE = "Splatward Seed"
OUTPUT_TITLE = "Splatward Output"

# The node with each title receives its value in the first of these inputs that it has.
_INPUT_NAMES = {
    IMAGE_TITLE: ("image",),
    REFERENCE_TITLE: ("image",),
    PROMPT_TITLE: ("text", "prompt", "value", "string"),
    SEED_TITLE: ("seed", "noise_seed", "value"),
}
_EXAMPLE_DIRECTORY = Path(__file__).with_name("comfyui_examples")
_MAX_FILE_BYTES = 5_000_000
_MAX_NESTING_DEPTH = 32
_EXPORT_ADVICE = "open the workflow in ComfyUI, and choose File > Export (API)"


@dataclass(frozen=True)
class Workflow:
    """A validated workflow. Two are equal if their nodes are, however their files are formatted."""

    nodes: dict[str, dict[str, Any]]  # by id; each has "class_type" and "inputs"

    def find_node_ids(self, title: str) -> list[str]:
        """Return the id of each node that has `title`, ignoring case and surrounding spaces."""
        return [node_id for node_id, node in self.nodes.items() if _get_title(node).casefold() == title.casefold()]

    def create_prompt(self, values: Mapping[str, str | int]) -> dict[str, Any]:
        """Return a copy of the nodes, in which those with each title of `values` have that value as their input."""
        nodes = copy.deepcopy(self.nodes)
        for title, value in values.items():
            for node_id in self.find_node_ids(title):
                nodes[node_id]["inputs"][_find_input_name(nodes[node_id], title)] = value
        return nodes


def _get_title(node: Mapping[str, Any]) -> str:
    metadata = node.get("_meta")
    return str(metadata.get("title", "")).strip() if isinstance(metadata, dict) else ""


def _find_input_name(node: Mapping[str, Any], title: str) -> str | None:
    # A list is a link to another node's output, which a value must not replace.
    return next((name for name in _INPUT_NAMES[title] if not isinstance(node["inputs"].get(name, []), list)), None)


def _is_node(value: object) -> bool:
    return (
        isinstance(value, dict) and isinstance(value.get("class_type"), str) and isinstance(value.get("inputs"), dict)
    )


def _is_within_depth(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    children = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_within_depth(child, depth - 1) for child in children)


def _check_titles(workflow: Workflow, name: str) -> None:
    if not workflow.find_node_ids(IMAGE_TITLE):
        raise FileFormatError(
            f"{name} has no node titled {IMAGE_TITLE!r}: give that title to the Load Image node that receives the view."
        )
    output_count = len(workflow.find_node_ids(OUTPUT_TITLE))
    if output_count != 1:
        raise FileFormatError(
            f"{name} has {output_count} nodes titled {OUTPUT_TITLE!r}: give that title to the one Preview Image or"
            " Save Image node that shows the edit."
        )
    for title, input_names in _INPUT_NAMES.items():
        for node_id in workflow.find_node_ids(title):
            node = workflow.nodes[node_id]
            if _find_input_name(node, title) is None:
                raise FileFormatError(
                    f"The node titled {title!r} in {name}, a {node['class_type']:.80}, has no unconnected input named"
                    f" {' or '.join(input_names)}: give that title to the node in which the value is entered."
                )


def read_workflow(path: PathLike, name: str = "") -> Workflow:
    """Read and validate the workflow at `path`. Messages call it `name`, by default its file name."""
    name = name or Path(path).name
    with open_for_reading(path) as stream:
        data = stream.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise FileFormatError(f"{name} is over {_MAX_FILE_BYTES:,} bytes, so it is not a workflow: {_EXPORT_ADVICE}.")
    try:
        nodes = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{name} is not JSON: {_EXPORT_ADVICE}.") from error
    if isinstance(nodes, dict) and isinstance(nodes.get("nodes"), list):
        raise FileFormatError(f"{name} is in ComfyUI's UI format, and the API format is needed: {_EXPORT_ADVICE}.")
    if not isinstance(nodes, dict) or not all(map(_is_node, nodes.values())):
        raise FileFormatError(
            f"{name} is not a workflow in API format, whose nodes each have class_type and inputs: {_EXPORT_ADVICE}."
        )
    if not _is_within_depth(nodes, _MAX_NESTING_DEPTH):
        raise FileFormatError(f"{name} nests its values more than {_MAX_NESTING_DEPTH} deep: {_EXPORT_ADVICE}.")
    workflow = Workflow(nodes)
    _check_titles(workflow, name)
    return workflow


def list_example_workflows() -> dict[str, Path]:
    """Return the path of each workflow that Splatward ships, by its name."""
    return {path.stem: path for path in sorted(_EXAMPLE_DIRECTORY.glob("*.json"))}


def resolve_workflow_path(workflow: PathLike | None) -> PathLike | None:
    """Return the path of the example if `workflow` is a string that names one, and otherwise `workflow`."""
    return list_example_workflows().get(workflow, workflow) if isinstance(workflow, str) else workflow
