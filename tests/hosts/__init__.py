"""The launchers that people have, each really run across two network namespaces."""
