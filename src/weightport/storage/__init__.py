"""Where bytes live: local files, remote stores, the hub, and atomic publishing."""
