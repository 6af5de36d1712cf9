"""Other libraries' attention functions, with their names and meanings. See docs/compat.md."""
