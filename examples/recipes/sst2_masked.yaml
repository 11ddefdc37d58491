# SST-2 for a masked model such as RoBERTa.
template: "{sentence} It was <mask>."
label_words: [terrible, great]
