"""What looks at a server or its models from outside: `check`, `verify` and the live view."""
