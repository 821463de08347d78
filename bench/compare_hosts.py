#!/usr/bin/env python3
"""Measures allfold across hosts against Gloo, Open MPI and the wire, and prints Markdown tables.

The hosts are network namespaces. Run it as root, with iproute2, and with a Python that has allfold,
torch and NumPy installed.
"""

from compare import main, require

if __name__ == "__main__":
    require("allfold", "numpy", "torch")
    from host_scenarios import comparisons

    main(__doc__, comparisons(), rounds=3)
