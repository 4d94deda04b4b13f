"""Planning of cameras by what they show, and the coverage of any cameras. It uses only geometry, on the CPU."""
