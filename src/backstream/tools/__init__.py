"""Tools: how they are declared, described to Claude and called."""
