"""Attacks that try to remove or bypass a protection."""
