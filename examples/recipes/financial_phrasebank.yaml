# Financial PhraseBank: the sentiment of company news.
template: "News: {sentence}\nSentiment:"
label_words: [negative, neutral, positive]
