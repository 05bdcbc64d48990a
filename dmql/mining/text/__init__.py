"""Mines the terms and topics of free text."""
