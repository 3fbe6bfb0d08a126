"""A catalogue that one service keeps and another copies, with flu_django or with django-cqrs."""
