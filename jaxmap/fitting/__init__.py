"""fit and fit_many, and their results."""
