class StatusCollector:
    pass
