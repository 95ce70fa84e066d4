"""Starts worker processes, talks to them, and restarts those that die."""
