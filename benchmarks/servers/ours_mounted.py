"""Backstream mounted in FastAPI, on the same uvicorn as the peers."""

from fastapi import FastAPI
from hosting import serve
from ours import app

api = FastAPI()
api.mount("/chat", app)
serve(api)
