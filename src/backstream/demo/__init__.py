"""`backstream demo`: a small agent, its chat page, and a panel with Claude's raw stream."""

from backstream.demo.app import demo_app

__all__ = ["demo_app"]
