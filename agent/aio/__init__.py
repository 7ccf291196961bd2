"""Small tools for asyncio: topics, threads, back-off and a rate limit."""
