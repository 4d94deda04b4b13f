"""Adversarial perturbations that degrade image editors. This package reads no files and opens no sockets.

To add a method, subclass `base.ProtectionMethod` in `methods/`, describe it with a `MethodSpec` in the core, and list
it in `registry.METHOD_CLASSES`.
"""
