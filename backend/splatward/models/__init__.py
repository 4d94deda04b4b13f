"""This package loads pretrained networks, and wraps them to take images [H, W, 3] with values from 0 to 1."""
