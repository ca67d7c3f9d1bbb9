"""The instrumented collectives library."""
