# RTE: does the first sentence imply the second? Label 0 is entailment.
template: "{sentence1}\nDoes this mean that \"{sentence2}\" is true? Yes or No?\nAnswer:"
label_words: [Yes, No]
