"""A fingerprint for each recipient of an asset. It needs only numpy, so no key or name leaves the owner's machine."""
