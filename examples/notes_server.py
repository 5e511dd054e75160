"""An MCP server on stdio that keeps notes in `notes.db`. `research.py` starts it."""

import sqlite3
from contextlib import closing

from mcp.server import MCPServer

server = MCPServer("notes", log_level="WARNING")


def sql(query: str, *values: str) -> list[tuple[str, str]]:
    with closing(sqlite3.connect("notes.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS notes (title TEXT, text TEXT)")
        return db.execute(query, values).fetchall()


@server.tool()
def search(word: str) -> str:
    """Find the notes that contain a word."""
    rows = sql("SELECT * FROM notes WHERE instr(lower(title || ' ' || text), lower(?))", word)
    return "\n\n".join(f"# {title}\n{text}" for title, text in rows) or "No note has that word."


@server.tool()
def save(title: str, text: str) -> str:
    """Add a note."""
    sql("INSERT INTO notes VALUES (?, ?)", title, text)
    return "Saved."


if __name__ == "__main__":
    server.run()
