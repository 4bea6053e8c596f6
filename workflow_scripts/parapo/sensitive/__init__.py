"""Personal data and credentials: detection in a corpus, matching in outputs, and decoys of the same form."""
