"""Measurements on PostgreSQL and RabbitMQ: python -m benchmarks --help"""
