"""The scikit-learn face of each model."""
