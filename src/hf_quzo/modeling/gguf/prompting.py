"""`Prompting`: how a GGUF model's chats are rendered, in tuning and by the programs that serve the result."""

from dataclasses import dataclass

from hf_quzo.modeling.gguf.modelfile import chat_settings
from hf_quzo.modeling.gguf.ollama_templates import served_template, with_defaults
from hf_quzo.modeling.gguf.templates import ChatTokens
from hf_quzo.modeling.gguf.vocabulary import Vocabulary
from hf_quzo.ollama_store import OllamaModel


@dataclass(frozen=True)
class Prompting:
    """The model's way of chatting.

    Args:
        template: In Jinja: the file's own, or for a model from Ollama one that gives Ollama's prompts.
        tokens: Of the file.
        ollama: The model in Ollama's store that the file belongs to, if any.
        is_ollamas: Whether Ollama already prompts that model as `template` does.
    """

    template: str | None
    tokens: ChatTokens
    ollama: OllamaModel | None = None
    is_ollamas: bool = False

    @classmethod
    def of(cls, vocabulary: Vocabulary, ollama: OllamaModel | None = None) -> "Prompting":
        own = vocabulary.template
        tokens = vocabulary.chat_tokens()
        if ollama is None:
            return cls(own, tokens)
        if served := served_template(ollama, own, tokens):
            return cls(served, tokens, ollama, is_ollamas=True)
        return cls(own and with_defaults(own, ollama), tokens, ollama)

    def modelfile_settings(self, template: str | None = None) -> list[str]:
        """For a model that was tuned with `template`, or if that is None with its own."""
        template = template or self.template
        keeps_ollamas = template is None or (self.is_ollamas and template == self.template)
        return chat_settings(template, self.tokens, self.ollama if keeps_ollamas else None, self.ollama)
