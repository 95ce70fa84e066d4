"""The `sklearn` backend, for pickled scikit-learn models."""
