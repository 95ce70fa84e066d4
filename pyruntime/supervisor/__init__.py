"""Starts worker processes, talks to them, and replaces those that die."""
