"""Converting data sets of other formats to records."""
