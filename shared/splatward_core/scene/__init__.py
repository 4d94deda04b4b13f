"""The in-memory scene: Gaussians, cameras, transforms and the protection marker."""
