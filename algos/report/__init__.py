"""Telling people how a run goes: findings, report.html, trackers and the model card. It all comes from the logs."""
