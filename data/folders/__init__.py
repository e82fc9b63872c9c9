"""Users' own folders, as people really keep them."""
