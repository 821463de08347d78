"""Installs and launches each library that is measured. It imports only `harness`."""
