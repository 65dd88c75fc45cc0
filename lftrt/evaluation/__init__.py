"""Quality metrics, parity checks and HTML reports."""
