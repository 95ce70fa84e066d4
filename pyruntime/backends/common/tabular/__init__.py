"""What the scikit-learn and XGBoost backends share: turning a request's tensors into a table."""
