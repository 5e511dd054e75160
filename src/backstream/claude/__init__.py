"""Talking to Claude: the history, the request, the client and the decoder."""
