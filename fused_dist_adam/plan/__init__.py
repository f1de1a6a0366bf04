"""Where each element lives, and which bucket is reduced when. It deals in integers only."""
