"""Row-wise expressions, and a model as one formula of them. Only NumPy is needed here."""
