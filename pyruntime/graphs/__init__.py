"""Compilers from each dialect of pipeline to the one form that the native router runs."""
