"""Everything that writes a cache: the adapt pass, merging and copying, each as one transaction."""
