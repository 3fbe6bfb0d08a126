"""The threads of `flu consume`, and what decides which event each of them takes."""
