"""The refresh: read the saved sources, build what changed, swap it in, then publish and export."""
