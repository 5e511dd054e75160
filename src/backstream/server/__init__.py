"""The ASGI application: access, and one module per protocol."""
