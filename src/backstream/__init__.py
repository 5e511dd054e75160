"""The production backend for a streaming Claude agent that uses tools."""
