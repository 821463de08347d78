"""Defines what a comparison is, starts its processes, and collects and reports its times.

It knows no particular library, and imports none of the other folders.
"""
