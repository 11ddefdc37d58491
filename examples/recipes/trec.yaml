# TREC: what kind of answer a question asks for.
template: "Q: {text}\nType:"
label_column: coarse_label
label_words: [expression, entity, description, human, location, number]
