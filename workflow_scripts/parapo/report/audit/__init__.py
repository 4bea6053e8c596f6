"""An audit's statistics, report sections and output files."""
