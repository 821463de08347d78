"""Tests of the files in dist/, as their users get them. `make test-dist` runs them."""
