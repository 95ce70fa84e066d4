"""`pyruntime.Server`: the server on a thread of the user's program."""
