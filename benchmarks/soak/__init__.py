"""Writers, senders and consumers under seeded faults, on servers of their own: python -m benchmarks.soak --help"""
