"""Inference that runs both models: guess, measure, repair, and verify."""
