"""Vision networks that others trained."""
