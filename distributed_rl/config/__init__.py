"""Typed settings, their checks, and how files and flags stack."""
