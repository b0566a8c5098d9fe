"""A row's images: their files, their places among its tokens, and their patches."""
