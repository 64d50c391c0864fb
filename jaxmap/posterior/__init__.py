"""What is done with a fit: NUTS, Laplace, profiles, prediction, the audit and plots."""
