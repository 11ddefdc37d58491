# TREC for a masked model such as RoBERTa.
template: " <mask>: {text}"
label_column: coarse_label
label_words: [Expression, Entity, Description, Human, Location, Number]
