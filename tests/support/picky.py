"""A model that never takes one word."""

from turnstream.protocol.wire import encode
from turnstream.testing import ModelError, ScriptedModel


def picky_model(**settings):
    def answer(request):
        return ModelError("rejected", "Not that word.") if b"Poison" in encode(request.messages) else "Done."

    return ScriptedModel(then=answer, **settings)
