"""Each kind of tool but MCP's, and the checks of what goes in and comes out."""
