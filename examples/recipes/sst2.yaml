# SST-2: the sentiment of film reviews.
template: "Review: {sentence}\nSentiment:"
label_words: [negative, positive]
