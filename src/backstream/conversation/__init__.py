"""Conversations: commands in, turns run, public events out."""
