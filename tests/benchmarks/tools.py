async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def fill(size: int) -> str:
    """Return this many characters."""
    return "x" * size
