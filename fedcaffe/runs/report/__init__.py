"""Self-contained report pages, and their figures as PDF."""
