"""Runs a module of drivers/ as a program, with bench/ on its import path.

Usage: run_driver.py MODULE [ARGUMENT...]
"""

import runpy
import sys

if __name__ == "__main__":
    runpy.run_module(f"drivers.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)
