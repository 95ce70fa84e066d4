"""`pyruntime check`: validates models and graphs without serving them."""
