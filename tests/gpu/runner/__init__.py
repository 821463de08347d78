"""The parts of `make gpu-test`, which run.py puts together."""
