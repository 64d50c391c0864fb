"""Reading and rewriting traced programs (jaxprs). It knows nothing of models."""
