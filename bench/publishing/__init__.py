"""Turns the results in bench/results/ into the pages and plots under docs/.

It imports `scenarios` and `harness`.
"""
