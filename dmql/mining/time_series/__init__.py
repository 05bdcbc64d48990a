"""Time series decomposition and anomaly detection."""
