"""Which config a kernel gets. Nothing here measures: `_search` does, and only when asked."""
