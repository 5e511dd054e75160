"""The AI SDK's protocol and AG-UI, as translations of the public events and commands."""
