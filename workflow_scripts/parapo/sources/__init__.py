"""Access to outside models and data. Only `downloads` and `hub` open network connections."""
