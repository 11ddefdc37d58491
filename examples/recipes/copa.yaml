# COPA: the likelier cause or effect. The question column holds one of those two words.
template: "{premise} What was the {question}?\nAnswer:"
