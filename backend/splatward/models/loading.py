"""Loading of pretrained models from a local path or the Hugging Face Hub, and classification of its failures."""

import importlib
import json
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, HTTPError, StrictDataclassError, XetDownloadError
from safetensors import SafetensorError
from torch import Tensor

from splatward_core.errors import ModelLoadError, SplatwardError

from ..engine.garbage_collection import pause_garbage_collection
from ..engine.memory import is_out_of_memory_error

logger = logging.getLogger(__name__)

Model = TypeVar("Model")

WRONG_KIND_REASON = "it is another kind of model"
_TIMM_WEIGHTS_FILENAME = "model.safetensors"
_MAX_REASON_LENGTH = 200
_MIN_VOCABULARY_FRACTION = 0.5  # A model's embedding table may be larger than its tokenizer's vocabulary.

_LIBRARY_NAMES = ("accelerate", "diffusers", "huggingface_hub", "peft", "transformers")
# The files can't be found or downloaded. `HTTPError` is the base class in whichever HTTP client the hub uses.
_ACCESS_ERRORS = (OSError, HTTPError, HFValidationError, XetDownloadError)
# The files are damaged, or hold another model. diffusers and transformers wrap some of these in an OSError.
_CONTENT_ERRORS = (SplatwardError, SafetensorError, StrictDataclassError, json.JSONDecodeError, UnicodeDecodeError)
# The libraries raise these for a config that does not match the weights or the class. From our code they are bugs.
_LIBRARY_CONTENT_ERRORS = (ValueError, RuntimeError, KeyError)
# diffusers wraps these in a RuntimeError when one of its lazy imports fails, which is no fault of the model.
_PROGRAMMING_ERRORS = (AttributeError, ImportError, TypeError)


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Silence the libraries' logs and warnings, unless our log level is DEBUG.

    They report each retry and each fallback, which would bury the one line that says what failed.
    """
    with ExitStack() as stack:
        if not logger.isEnabledFor(logging.DEBUG):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for library_logger in map(logging.getLogger, _LIBRARY_NAMES):
                stack.callback(library_logger.setLevel, library_logger.level)
                library_logger.setLevel(logging.CRITICAL)
        yield


def log_model_load(model_type: str, name: str, device: torch.device, dtype: torch.dtype) -> None:
    logger.info("Loading %s %s on %s in %s.", model_type, name, device, dtype)


def get_model_display_name(name: str) -> str:
    """Return a model's name for a report, which must not reveal the user's directories."""
    return Path(name).name if Path(name).is_absolute() else name


def get_timm_weights_path(name: str, **options: Any) -> str:
    """Return the weights file of a timm model. timm itself needs torchvision, which may not match the user's torch."""
    if Path(name).is_dir():
        return str(Path(name, _TIMM_WEIGHTS_FILENAME))
    return hf_hub_download(name, _TIMM_WEIGHTS_FILENAME, **options)


def load_state_dict(model: torch.nn.Module, state_dict: Mapping[str, Tensor], *, assign: bool = False) -> None:
    """Load `state_dict` into `model`, and raise `ModelLoadError` unless every key and shape matches."""
    try:
        model.load_state_dict(state_dict, assign=assign)
    except RuntimeError as error:
        raise ModelLoadError(WRONG_KIND_REASON) from error


def load_complete_model(model_class: Any, name: str, **options: Any) -> Any:
    """Call `model_class.from_pretrained`, and reject missing keys, which it would leave at random values."""
    model, loading_info = model_class.from_pretrained(name, output_loading_info=True, **options)
    if loading_info["missing_keys"]:
        raise ModelLoadError(f"{WRONG_KIND_REASON}, and lacks {min(loading_info['missing_keys'])}")
    return model


def check_pipeline_weights(pipeline: Any) -> None:
    """Reject a pipeline with missing keys, which diffusers leaves on the meta device."""
    for component_name, component in pipeline.components.items():
        if isinstance(component, torch.nn.Module):
            for key, parameter in component.named_parameters():
                if parameter.is_meta:
                    raise ModelLoadError(f"its {component_name} lacks {key}")


def check_vocabulary(tokenizer: Any, text_config: Any) -> None:
    """Reject the nearly empty tokenizer that transformers silently returns after an interrupted download."""
    if len(tokenizer) < _MIN_VOCABULARY_FRACTION * text_config.vocab_size:
        raise ModelLoadError("its tokenizer's vocabulary is missing")


def load_with_tokenizer(class_name: str, name: str, **options: Any) -> tuple[Any, Any]:
    """Return the image-text model `name`, as transformers' class `class_name`, and its tokenizer."""
    import transformers

    model = load_complete_model(getattr(transformers, class_name), name, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    check_vocabulary(tokenizer, model.config.text_config)
    return model, tokenizer


def _is_raised_in_library(error: Exception) -> bool:
    module_names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module_name.partition(".")[0] in _LIBRARY_NAMES for module_name in module_names)


def _is_load_failure(error: Exception) -> bool:
    """Return whether the model's files or the network caused `error`, rather than a bug."""
    if isinstance(error, _ACCESS_ERRORS + _CONTENT_ERRORS):
        return True
    if isinstance(error.__cause__, _PROGRAMMING_ERRORS):
        return False
    # The tokenizers library raises the base class itself for a damaged vocabulary.
    return (isinstance(error, _LIBRARY_CONTENT_ERRORS) or type(error) is Exception) and _is_raised_in_library(error)


def _has_cause(error: BaseException | None, error_types: tuple[type[BaseException], ...]) -> bool:
    """Return whether `error`, or an exception that it wraps, is one of `error_types`."""
    if error is None:
        return False
    return isinstance(error, error_types) or _has_cause(error.__cause__ or error.__context__, error_types)


def _describe_load_failure(error: Exception, name: str, description: str) -> str:
    first_line = str(error).partition("\n")[0]
    reason = first_line.rstrip(".")[:_MAX_REASON_LENGTH] or repr(error)
    content_message = f"{name} does not hold {description} that can be loaded ({reason})."
    if Path(name).exists():
        return content_message
    if _has_cause(error, (GatedRepoError,)):
        return f"{name}, {description}, is gated: accept its terms on huggingface.co, and log in with `hf auth login`."
    if not isinstance(error, _ACCESS_ERRORS) or _has_cause(error, _CONTENT_ERRORS):
        return (
            f"{content_message} Check the name, or delete the model from the Hugging Face cache to download it again."
        )
    if constants.HF_HUB_OFFLINE:
        return (
            f"The weights of {name}, {description}, are not on this disk, and downloads are off: allow Blender's online"
            " access or unset HF_HUB_OFFLINE, or give a directory that holds them."
        )
    return (
        f"The weights of {name}, {description}, could not be fetched: check the name, the connection to"
        " huggingface.co and the free disk space, or give a directory that holds them."
    )


def _load_or_download(load_model: Callable[..., Model], name: str) -> Model:
    try:
        return load_model(name, local_files_only=True)
    except Exception as error:
        # A library may fail in any way on a partly downloaded model. If the cause is a bug, the next call repeats it.
        may_lack_files = _is_load_failure(error) or _is_raised_in_library(error)
        can_download = not constants.HF_HUB_OFFLINE and not Path(name).exists()
        if is_out_of_memory_error(error) or not (may_lack_files and can_download):
            raise
        logger.info("Downloading %s, because it can't be loaded from the cache (%s).", name, type(error).__name__)
    return load_model(name)


@pause_garbage_collection()
def load_pretrained(load_model: Callable[..., Model], name: str, description: str, libraries: Sequence[str]) -> Model:
    """Load a model, without network access if its files are already on disk.

    Args:
        load_model: Takes `name` and the options of `from_pretrained`. It raises `ModelLoadError` with a clause such as
            `WRONG_KIND_REASON` to reject the model.
        name: A Hugging Face repository or a local path.
        description: A noun phrase for error messages, such as "a VAE".
        libraries: Which of "diffusers" and "transformers" `load_model` uses.

    Raises:
        ModelLoadError: The files are missing, damaged or of another model, or the download failed. Bugs and
            out-of-memory errors propagate unchanged.
    """
    for library_name in libraries:
        # A library sets its log level when it is imported, so the import precedes `suppress_library_logs`.
        library_logging = importlib.import_module(f"{library_name}.utils.logging")
        library_logging.disable_progress_bar()  # Its bars would overwrite ours.
    try:
        with suppress_library_logs():
            return _load_or_download(load_model, name)
    except Exception as error:
        if is_out_of_memory_error(error) or not _is_load_failure(error):
            raise
        raise ModelLoadError(_describe_load_failure(error, name, description)) from error
