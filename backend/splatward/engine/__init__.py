"""The training loop, with its checkpoints and progress reports. Importing this package does not import torch."""
