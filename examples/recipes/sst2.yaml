# SST-2: the sentiment of film reviews.
template: "{sentence} It was"
label_words: [terrible, great]
