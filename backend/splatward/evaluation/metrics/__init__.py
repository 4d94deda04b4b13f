"""Metrics on rendered images, latents and masks."""
