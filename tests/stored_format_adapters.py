"""Every internal name that the stored-format tests use. When code moves, update this module and not those tests.

The imports are local because the module is loaded both with torch and with bpy, which have separate environments.
"""


def save_checkpoint_at_every_step(monkeypatch):
    from splatward.engine import loop

    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop, "MAX_SAVE_TIME_FRACTION", float("inf"))


def save_tiny_editor(directory):
    """Save the seeded, untrained editor that `checkpoints/edit.checkpoint.gz` was made with."""
    from helpers import tiny_editor

    tiny_editor.create_pipeline().save_pretrained(directory)


def get_wheel_digest(addon):
    return addon.client.installer.compute_wheel_digest()


def read_installation(addon):
    """Return what the add-on's preferences show for the installed backend."""
    installation = addon.client.installer.Installation.from_preferences()
    return {"state": installation.state, "size_bytes": installation.size_bytes, "has_models": installation.has_models}
