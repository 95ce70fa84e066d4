"""What the backends for tabular models share: turning a request's tensors into a table."""
