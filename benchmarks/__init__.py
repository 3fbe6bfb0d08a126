"""Measurements on PostgreSQL and RabbitMQ. Each module runs alone: python -m benchmarks.NAME"""
