"""One small Django project that can publish in each of the compared ways, and the processes that run it."""
