"""A memory-mapped index of a corpus's normalized text. Reading one imports only numpy."""
