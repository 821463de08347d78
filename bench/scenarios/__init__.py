"""Lists the comparisons: which contenders run which calls, at which sizes.

It imports `contenders` and `harness`.
"""
