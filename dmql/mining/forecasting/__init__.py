"""Forecasts time series."""
