"""Ports kept aside while comparison and inference were developed, to show how they do on unseen code."""
