"""What the scikit-learn and XGBoost backends share."""
