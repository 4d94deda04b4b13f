"""Runs code against another checkout of Splatward, for comparisons side by side."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
_PREAMBLE = """
import json, sys, torch, splatward
keywords = json.loads(sys.argv[1])
if sys.argv[2] == "float32":
    torch.cpu.get_capabilities = dict
"""


def get_import_path(checkout: Path) -> str:
    """Return the value of PYTHONPATH that selects the packages of `checkout`."""
    return os.pathsep.join(str(checkout.absolute() / name) for name in ("backend", "shared"))


def run_in_checkout(checkout: Path, code: str, keywords: dict[str, Any], *, float32: bool) -> str:
    """Run `code`, which can use `splatward` and `keywords`, in a new process, and return its output.

    With `float32`, the CPU acts as one with only AVX2.
    """
    environment = os.environ | {"PYTHONPATH": get_import_path(checkout)}
    if float32:
        environment |= _AVX2_ENVIRONMENT
    arguments = [json.dumps(keywords, default=str), "float32" if float32 else "auto"]
    command = [sys.executable, "-c", _PREAMBLE + code, *arguments]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
