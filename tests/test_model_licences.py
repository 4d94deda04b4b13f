"""docs/models.md gives the licence of every default model."""

import re

from helpers.scenes import ROOT
from splatward_core.settings.registry import JOB_SPECS


def test_models_page_has_one_complete_row_for_each_default_model():
    specs = [spec for job in JOB_SPECS.values() for spec in job.settings_class.list_specs() if spec.is_model]
    defaults = [[spec.default] if isinstance(spec.default, str) else spec.default for spec in specs]
    expected_names = {name for names in defaults for name in names if name}
    page = (ROOT / "docs/models.md").read_text("utf-8")
    documented_names = re.findall(r"^\| `([^`]+)` \|(?: [^|]+ \|){4}$", page, re.M)
    assert expected_names
    assert sorted(documented_names) == sorted(expected_names)
