"""A request's path: validate, media, prompt, token ids and positions, backend, answers."""
