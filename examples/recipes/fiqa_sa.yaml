# FiQA: the sentiment toward one company, of the several that a sentence may name.
template: "News: {sentence}\nSentiment toward {target}:"
label_words: [negative, neutral, positive]
