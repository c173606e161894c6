"""Multilingual image-text contrast with a fusion encoder, on strict and weak pairs."""
