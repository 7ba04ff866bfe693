"""Reading and building speed, size on disk and scaling, beside the peers and against the targets."""
