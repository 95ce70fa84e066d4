"""The protocols that clients speak. Each translates, and calls the service."""
