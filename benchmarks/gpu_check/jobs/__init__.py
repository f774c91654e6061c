"""Ordinary training scripts, one to a file. None of them imports flopsight."""
