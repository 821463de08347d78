#!/usr/bin/env python3
"""Measures allfold's wheel against Gloo and mpi4py, and prints Markdown tables.

Run it with a Python that has allfold, torch and NumPy installed.
"""

from compare import main, require

if __name__ == "__main__":
    require("allfold", "numpy", "torch")
    from python_scenarios import comparisons

    main(__doc__, comparisons(), rounds=3)
