"""Which citations are public: web pages, the person's attachments, and what a tool publishes."""

from collections.abc import Iterable, Mapping

from backstream.events import Source
from backstream.records import Block


def _source(title: object, url: object = None) -> Source:
    link = url if isinstance(url, str) and url.startswith(("https://", "http://")) else None
    return Source(str(title or link or "Source"), link)


def offered(blocks: Iterable[Block]) -> dict[str, Source]:
    """The citable things in some public blocks, under the name that a citation gives them."""
    found = {}
    for block in blocks:
        match block:
            case {"type": "search_result", "source": str(source)}:
                found[source] = _source(block.get("title"), source)
            case {"type": "document", "title": str(title)}:
                found[title] = _source(title)
            case {
                "type": "web_fetch_tool_result",
                "content": {"url": url, "content": {"title": str(title)}},
            }:
                found[title] = _source(title, url)
    return found


def cited(block: Block, public: Mapping[str, Source]) -> list[Source]:
    """The public sources that a text block cites, each once."""
    sources = []
    for citation in block.get("citations") or ():
        match citation:
            case {"type": "web_search_result_location", "url": url}:
                sources.append(_source(citation.get("title"), url))
            case {"source": str(name)} | {"document_title": str(name)} if name in public:
                sources.append(public[name])
    return list(dict.fromkeys(sources))
