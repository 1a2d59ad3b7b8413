"""Images: their handles, their pixels, and the tower that turns those into embeddings."""
