"""Sampling on SGLang servers. The trainer only talks HTTP to them, so it needs no SGLang of its own."""
