"""The registry of protection methods."""

from splatward.protection.registry import METHOD_CLASSES
from splatward_core.settings.protection_methods import METHOD_SPECS


def test_every_method_spec_has_a_class():
    assert METHOD_CLASSES.keys() == METHOD_SPECS.keys()
