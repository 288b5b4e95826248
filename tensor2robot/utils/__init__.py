"""The TF1 library's import paths. They only re-export; new code imports from the other packages."""
