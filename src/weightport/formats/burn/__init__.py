"""The Rust framework burn: its `.bpk` packs and `.mpk` records."""
