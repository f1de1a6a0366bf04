"""What differs between machines and torch versions: private torch calls, CUDA streams, and glibc's allocator."""
