"""The `xgboost` backend."""
