"""Small helpers that both the server and its workers use."""
