"""The tests for a machine with a GPU, which `make gpu-bundle` carries there."""
