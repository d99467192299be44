"""Results side by side, and as a page. All of it comes from storage."""
