"""What makes a configuration invalid. Each rule yields its problems; validation.py runs them."""
